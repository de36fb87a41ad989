"""Shows tools, past calls and results to a model whose chat format has no place for them."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from manymodal.core.request import Chat, Message, Part
from manymodal.parsing.calls.reader import TAGGED
from manymodal.prompting.react import fold, with_instruction

Escape = Callable[[str], str]

_INSTRUCTION = """You can use these tools:
{tools}

To call one, write this and wait for its <tool_response>:
<tool_call>
{{"name": "tool name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def results_in_call_order(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Few prompts show call ids, so only its place ties a result to its call."""
    ordered: list[Message] = []
    for _, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        places = {call.id: index for index, call in enumerate(ordered[-1].tool_calls)} if ordered else {}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id or "", len(places)))
    return tuple(ordered)


def with_tagged_tools(chat: Chat, escape: Escape) -> Chat:
    """The fallback prompt. Arguments are escaped, since some markers are live in an assistant's text."""
    messages: list[Message] = []
    for are_results, run in itertools.groupby(chat.messages, lambda message: message.role == "tool"):
        if are_results:
            parts: list[Part] = []
            for message in run:
                parts += ["\n<tool_response>\n" if parts else "<tool_response>\n", *message.parts, "\n</tool_response>"]
            messages.append(Message("user", tuple(parts)))
        else:
            messages += [_with_calls_as_text(message, escape) for message in run]
    if chat.tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        instruction = _INSTRUCTION.format(tools=lines)
        if messages[0].role == "system":
            messages[0] = replace(messages[0], parts=(*messages[0].parts, "\n\n", instruction))
        else:
            messages.insert(0, Message("system", (instruction,)))
    return replace(chat, messages=tuple(messages), tools=())


def _with_calls_as_text(message: Message, escape: Escape) -> Message:
    if not message.tool_calls:
        return message
    calls = TAGGED.write([replace(c, name=escape(c.name), arguments=escape(c.arguments)) for c in message.tool_calls])
    return replace(message, parts=(*message.parts, "\n" + calls if message.text else calls), tool_calls=())


def with_react_tools(chat: Chat, escape: Escape) -> Chat:
    """Qwen-1's ReAct dialogue, for a text model that has a template."""
    system, exchanges = fold(chat, escape)
    if chat.tools:
        carrier = next((exchange for exchange in reversed(exchanges) if exchange.answer is not None), exchanges[-1])
        carrier.question = with_instruction(chat.tools, carrier.question)
    messages = [Message("system", (system,))]
    for exchange in exchanges:
        messages.append(Message("user", (exchange.question,)))
        if exchange.answer is not None:
            messages.append(Message("assistant", (exchange.answer,)))
    ending = "continue" if chat.messages[-1].role == "tool" else chat.ending
    return replace(chat, messages=tuple(messages), tools=(), ending=ending)
