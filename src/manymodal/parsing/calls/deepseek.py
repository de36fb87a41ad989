"""DeepSeek-V2.5's markers, around fenced JSON."""

import re

from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.syntax import CallSyntax, dump_arguments, load_object
from manymodal.parsing.calls.transcript import Transcript


def marker(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_ALL_BEGIN, _ALL_END = marker("tool calls begin"), marker("tool calls end")
_BEGIN, _SEP, _END = marker("tool call begin"), marker("tool sep"), marker("tool call end")

# V2.5's own template ignores tools, loses a call that comes with text, and is well formed only for a conversation's
# first pair of calls. In this one, [words] stands for a marker.
_TEMPLATE = """\
{{ bos_token }}{% if messages[0].role == 'system' %}{{ messages[0].content }}{{ '\\n\\n' if tools }}{% endif %}\
{% if tools %}{{ '## Tools\\n\\n### Function\\n\\nYou have the following functions available:' }}\
{% for tool in tools %}\
{{ '\\n\\n- `' ~ tool.function.name ~ '`:\\n```json\\n' ~ tool.function | tojson(indent=4) ~ '\\n```' }}\
{% endfor %}{% endif %}\
{% for message in messages %}\
{% set after_result = not loop.first and loop.previtem.role == 'tool' %}\
{% if message.role == 'user' %}[User]{{ message.content }}\
{% elif message.role == 'assistant' %}{{ '[Assistant]' if not after_result }}{{ message.content }}\
{% for call in message.tool_calls %}{{ '[tool calls begin]' if loop.first else '\\n' }}\
{% set arguments = call.function.arguments %}\
[tool call begin]function[tool sep]{{ call.function.name }}\
{{ '\\n```json\\n' ~ (arguments if arguments is string else arguments | tojson) ~ '\\n```' }}[tool call end]\
{{ '[tool calls end]' if loop.last }}{% endfor %}{{ eos_token }}\
{% elif message.role == 'tool' %}{{ '\\n' if after_result else '[tool outputs begin]' }}\
[tool output begin]{{ message.content }}[tool output end]\
{{ '[tool outputs end]' if loop.last or loop.nextitem.role != 'tool' }}{% endif %}{% endfor %}\
{{ '[Assistant]' if add_generation_prompt and (messages | last).role != 'tool' }}"""
TOOL_TEMPLATE = re.sub(r"\[([A-Za-z ]+)\]", lambda match: marker(match[1]), _TEMPLATE)


class DeepseekMarkers(CallSyntax):
    name = "deepseek"
    opener = _ALL_BEGIN
    tail = f"\n```{_END}"
    separator = "\n"
    closer = _ALL_END
    markers = (_ALL_BEGIN, _ALL_END, _BEGIN, _SEP, _END)

    def head(self, name: str) -> str:
        return f"{_BEGIN}function{_SEP}{name}\n```json\n"

    def read(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
        if structure.formatted and (yield from self._read_formatted_answer(text, out)):
            return
        while (yield from text.until(_ALL_BEGIN, sink=out.add_text)):
            earlier_calls = out.calls
            while (yield from self._read_call(text, out, structure)):
                if structure.one_call:
                    return
            if out.calls == earlier_calls and not structure.calls_enforced:
                out.add_text(_ALL_BEGIN)
            else:
                yield from text.skip_space()
                yield from text.take(_ALL_END)

    def _read_call(self, text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[bool]:
        start = text.at
        yield from text.skip_space()
        if structure.calls_enforced and (yield from self._read_enforced(text, out, structure)):
            yield from text.until(_END)
        elif call := (yield from self._read_whole(text, structure)):
            out.add_call(*call)
        else:
            text.at = start
            if structure.calls_enforced and text.cut_short:  # the start of a call that was never named
                text.at = len(text.text)
                return False
        return text.at > start

    def _read_whole(self, text: Scanner, structure: ReplyStructure) -> Step[tuple[str, str] | None]:
        if not (yield from text.take(f"{_BEGIN}function{_SEP}")):
            return None
        name, _ = yield from text.text_until("\n")
        if name.strip() not in structure.tools or not (yield from text.take("```json")):
            return None
        yield from text.skip_space()
        body = "{}" if (yield from text.take("```")) else (yield from text.json_object())
        arguments = None if body is None else load_object(body)
        if arguments is None or (dumped := dump_arguments(arguments)) is None:
            return None
        yield from text.skip_space()
        yield from text.take("```")
        yield from text.skip_space()
        return (name.strip(), dumped) if (yield from text.take(_END)) else None
