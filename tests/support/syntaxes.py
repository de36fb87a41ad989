"""Chat templates of our own making, one for each way that models write calls, and replies drawn at random."""

import asyncio
import json
import random
import re
from dataclasses import dataclass

import numpy as np

from manymodal.core.call_syntax import KEY
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Output
from manymodal.core.events import CallArguments, CallStart, Reasoning, Text
from manymodal.dialects.chat_request import ChatBody
from manymodal.families.base import FamilyOptions
from manymodal.families.registry import family_for
from tests.support import tokenizers

_THOUGHT = "{% if m.reasoning_content %}[MUSE]{{ m.reasoning_content }}[/MUSE]{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls %}{% set f = call.function %}"
_EACH_PAIR = "{% for key, value in f.arguments | items %}"
_RAW = "{{ value if value is string else value | tojson }}"
_COMMA = "{{ ', ' if not loop.last }}{% endfor %}"
_PYTHON_CALLS = f"[{_EACH_CALL}{{{{ f.name }}}}({_EACH_PAIR}{{{{ key }}}}={{{{ '%r' % (value,) }}}}{_COMMA}){_COMMA}]"
_QUOTING = (
    "{% macro spell(x) %}{% if x is string %}<|q|>{{ x }}<|q|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x | dictsort %}{{ k }}:{{ spell(v) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for v in x %}{{ spell(v) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)


def chatml(calls, *, before="", thought=_THOUGHT, text="{{ m.content }}", tools=True):
    return (
        before
        + "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}" * tools
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        + f"{thought}{text}{{% if m.tool_calls %}}{calls}{{% endif %}}"
        + "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


# In the manner of gpt-oss, with ChatML's end token.
CHANNELS = (
    "<|start|>system<|message|>Effort: {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or [] %}{{ ' // ' + tool.function.description }} "
    "{{ tool.function | tojson }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('Text or thinking, not both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|im_end|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|im_end|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


@dataclass(frozen=True)
class Dialect:
    template: str
    call: str  # of `plan`, with PLANNED, as a model might write it
    second: str | None = None  # the same, followed by a call of `clock`
    thought: str = "[MUSE]Hm.[/MUSE]"


PLANNED = {"city": "12 Rue d'Été", "days": 3, "zip": "0150", "tags": ["a", "b"], "late": True}
_JSON = json.dumps(PLANNED, ensure_ascii=False)
_RAW_VALUES = {key: value if isinstance(value, str) else str(value) for key, value in PLANNED.items()}
_KEYWORDS = "city=\"12 Rue d'Été\", days='3', zip='0150', tags=('a', 'b',), late=True"


def _tags(pattern):
    return "".join(pattern.format(key=key, value=value) for key, value in _RAW_VALUES.items())


_TAGGED = "<invoke>\n<tool=plan>" + _tags("\n<arg={key}>\n{value}\n</arg>") + "\n</tool>\n</invoke>"
_KEYED = "<do>plan" + _tags("<k>{key}</k><v>{value}</v>") + "</do>"
_FLAGGED = '<acts><act name="plan">' + "".join(
    f'<p name="{key}" text=' + (f'"yes">{value}</p>' if isinstance(value, str) else f'"no">{json.dumps(value)}</p>')
    for key, value in PLANNED.items()
)
_QUOTED = "<|run>call:plan{city:<|q|>12 Rue d'Été<|q|>,days:3,late:true,"
_QUOTED += "tags:[<|q|>a<|q|>,<|q|>b<|q|>],zip:<|q|>0150<|q|>}<run|>"
_NAMED = f"[RUN]plan[ID]a1b2c3d4e[WITH]{_JSON}"
_ALIKE = f"<|tool_calls_begin|><|tool_call_begin|>plan<|with|>{_JSON}<|tool_call_end|>"
_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

DIALECTS = {
    "json list": Dialect(
        chatml(
            "[CALLS][" + _EACH_CALL + '{"tool": "{{ f.name }}", "input": {{ f.arguments | tojson }}}' + _COMMA + "]"
        ),
        f'[CALLS] [{{"input": {_JSON}, "tool": "plan"}}]',
        f'[CALLS][{{"tool": "plan", "input": {_JSON}}},\n{{"tool": "clock", "input": {{}}}}]',
    ),
    "name, id and json": Dialect(
        chatml(
            _EACH_CALL + "{% if call.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
            "{{ '[RUN]' + f.name + '[ID]' + call.id + '[WITH]' + f.arguments }}{% endfor %}"
        ),
        _NAMED,
        _NAMED + "[RUN]clock[ID]f5g6h7i8j[WITH]{}",
    ),
    "bare json": Dialect(
        chatml(
            "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call a turn') }}{% endif %}"
            + _EACH_CALL
            + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}',
            text="{{ m.content if not m.tool_calls }}",
        ),
        f'{{"type": "function", "name": "plan", "parameters": {_JSON}}}',
        f'{{"name": "plan", "parameters": {_JSON}}}; {{"name": "clock", "parameters": {{}}}}',
    ),
    "tags": Dialect(
        chatml(
            _EACH_CALL + "<invoke>\n<tool={{ f.name }}>\n" + _EACH_PAIR + "<arg={{ key }}>\n{{ value }}\n</arg>\n"
            "{% endfor %}</tool>\n</invoke>{{ '\n' if not loop.last }}{% endfor %}"
        ),
        _TAGGED,
        _TAGGED + "\n<invoke>\n<tool=clock>\n</tool>\n</invoke>",
    ),
    "key and value tags": Dialect(
        chatml(
            f"{_EACH_CALL}<do>{{{{ f.name }}}}{_EACH_PAIR}<k>{{{{ key }}}}</k><v>{_RAW}</v>"
            "{% endfor %}</do>{% endfor %}"
        ),
        _KEYED,
        _KEYED + "<do>clock</do>",
    ),
    "tags that flag text": Dialect(
        chatml(
            "<acts>" + _EACH_CALL + '<act name="{{ f.name }}">' + _EACH_PAIR + '<p name="{{ key }}" '
            "text=\"{{ 'yes' if value is string else 'no' }}\">" + _RAW + "</p>{% endfor %}</act>{% endfor %}</acts>"
        ),
        _FLAGGED + "</act></acts>",
        _FLAGGED + '</act>\n<act name="clock"></act>\n</acts>',
    ),
    "tags named for their keys": Dialect(
        chatml(
            _EACH_CALL + "<use><name>{{ f.name }}</name>\n" + _EACH_PAIR + "<{{ key }}>" + _RAW + "</{{ key }}>\n"
            "{% endfor %}</use>{% endfor %}"
        ),
        "<use><name>plan</name>\n" + _tags("<{key}>{value}</{key}>\n") + "</use>",
    ),
    "a tag named for the tool": Dialect(
        chatml(_EACH_CALL + "<|tool-1|><{{ f.name }}>{{ f.arguments | tojson }}</{{ f.name }}>{% endfor %}"),
        f"<|tool-1|><plan>{_JSON}</plan>",
        f"<|tool-1|><plan>{_JSON}</plan><|tool-1|><clock></clock>",
    ),
    "lines": Dialect(
        chatml(
            _EACH_CALL + "<run>{{ f.name }}\n" + _EACH_PAIR + "{{ key }}: " + _RAW + "\n{% endfor %}</run>{% endfor %}"
        ),
        "<run>plan\n" + _tags("{key}: {value}\n") + "</run>",
    ),
    "markers that begin alike": Dialect(
        chatml(
            "<|tool_calls_begin|>" + _EACH_CALL + "<|tool_call_begin|>{{ f.name }}{% if f.arguments %}<|with|>"
            "{{ f.arguments | tojson }}{% endif %}<|tool_call_end|>{% endfor %}<|tool_calls_end|>"
        ),
        _ALIKE + "<|tool_calls_end|>",
        _ALIKE + "<|tool_call_begin|>clock<|tool_call_end|><|tool_calls_end|>",
    ),
    "python": Dialect(
        chatml(f"<|calls|>{_PYTHON_CALLS}<|/calls|>"),
        f"<|calls|>[plan({_KEYWORDS})]<|/calls|>",
        f"<|calls|>[plan({_KEYWORDS},), clock()]<|/calls|>",
    ),
    "bare python": Dialect(chatml(_PYTHON_CALLS), f"[plan({_KEYWORDS})]", f"[plan({_KEYWORDS}), clock()]"),
    "markers for quotes": Dialect(
        chatml(_EACH_CALL + "<|run>call:{{ f.name }}{{ spell(f.arguments) }}<run|>{% endfor %}", before=_QUOTING),
        _QUOTED,
        _QUOTED + "<|run>call:clock{}<run|>",
    ),
    "framed answer": Dialect(
        chatml(
            _EACH_CALL + "<tool_call>{{ f | tojson }}</tool_call>{% endfor %}",
            text="{% if m.content %}<|say|>{{ m.content }}<|/say|>{% endif %}",
        ),
        f'<tool_call>{{"name": "plan", "arguments": {_JSON}}}</tool_call>',
    ),
    "channels": Dialect(
        CHANNELS, f"<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{_JSON}", thought=_ANALYSIS
    ),
}
_SPECIAL = re.compile(r"<\|[^<>]+>|<[^<>|]+\|>|\[/?[A-Z_]+\]")


def write_checkpoint(folder, template, specials=(), ends=()):
    """With no weights. Every marker in bars or capitals is a special token."""
    tokenizer = tokenizers.byte_level(template, [*dict.fromkeys([*_SPECIAL.findall(template), *specials, *ends])])
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "vocab_size": len(tokenizer), "max_position_embeddings": 32768}
    config["eos_token_id"] = tokenizer.convert_tokens_to_ids(["<|im_end|>", *ends])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def family_of(folder):
    checkpoint = Checkpoint(folder)
    return family_for(checkpoint)(checkpoint, FamilyOptions())


class Babbler:
    """An engine whose model wants to write `wish`, and picks at random once that is over or forbidden."""

    def __init__(self, family, seed, wish=""):
        self._family, self._random, self._wish = family, random.Random(seed), family.tokenizer.encode(wish)
        pieces = [family.tokenizer.piece(token) for token in range(family.vocabulary)]
        # Punctuation and markers end values, and are what could confuse a reader.
        self._weights = np.array([1 if piece.strip().isalnum() else 8 if piece.isascii() else 0.1 for piece in pieces])
        self.written = []

    async def generate(self, prompt, sampling):
        guide = sampling.constraint.start(sampling.stop_token_ids) if sampling.constraint else None
        wish, reason = list(self._wish), None
        while not reason:
            wish = wish or self._whim(sampling)
            favourite = wish.pop(0)
            banned = guide.banned(lambda favourite=favourite: favourite) if guide else None
            if banned is not None and banned[favourite]:
                wish, favourite = [], self._random.choices(range(len(banned)), self._weights * ~banned)[0]
            self.written.append(favourite)
            reason = sampling.finish_reason(favourite, len(self.written))
            if guide and reason != "stop":
                guide.accept(favourite)
                reason = "stop" if guide.exhausted else reason
            yield Output(favourite, finish_reason=reason)

    def _whim(self, sampling):
        """Often a piece of the syntax, since no run of random tokens would spell one."""
        syntax, chance = sampling.reading.call_syntax, self._random.random()
        if chance < 0.05:
            return [min(sampling.stop_token_ids)]
        pairs = syntax and syntax.pairs
        pieces = [
            "null",
            "true",
            "7",
            "[]",
            *([pairs.value_closer or "\n", pairs.quote, syntax.tail] * 2 if pairs else ()),
        ]
        if chance < 0.4 and (piece := self._random.choice(pieces).partition(KEY)[0]):
            return self._family.tokenizer.encode(piece)
        return self._random.choices(range(len(self._weights)), self._weights)


def reply_of(family, engine, **fields):
    """Text, reasoning, calls and finish reason."""
    body = ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": "Go"}], **fields}).encode())
    (request,) = body.translate()
    prompt = family.build_inputs(request)

    async def collect():
        sampling = family.build_generate_kwargs(request, prompt)
        return [event async for event in family.build_streaming_iter(engine, prompt, sampling)]

    events, calls = asyncio.run(collect()), []
    for event in events:
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            calls[-1][1] += event.text
    text, reasoning = ("".join(event.text for event in events if isinstance(event, kind)) for kind in (Text, Reasoning))
    return text, reasoning, calls, events[-1].reason
