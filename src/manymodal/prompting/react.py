"""Folds messages into the question-and-answer pairs that Qwen was trained on, with ReAct for functions."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from manymodal.core.errors import InvalidRequest
from manymodal.core.request import Chat, Message, tool_name

_DEFAULT_SYSTEM = "You are a helpful assistant."
# The model was trained on these exact words.
_TOOL = "{name}: Call this tool to interact with the {title} API. What is the {title} API useful for? {use} Parameters: {parameters}"  # noqa: E501
_REACT = """Answer the following questions as best you can. You have access to the following APIs:

{tools}

Use the following format:

Question: the input question you must answer
Thought: you should always think about what to do
Action: the action to take, should be one of [{names}]
Action Input: the input to the action
Observation: the result of the action
... (this Thought/Action/Action Input/Observation can be repeated zero or more times)
Thought: I now know the final answer
Final Answer: the final answer to the original input question

Begin!"""


@dataclass
class Exchange:
    question: str
    answer: str | None = None
    messages: int = 1


def with_instruction(tools: Sequence[Mapping[str, Any]], question: str) -> str:
    lines, names = [], []
    for tool in tools:
        function = tool["function"]
        names.append(name := tool_name(tool))
        title = function.get("name_for_human") or function.get("name") or name
        use = function.get("description_for_model") or function.get("description") or ""
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        lines.append(_TOOL.format(name=name, title=title, use=use, parameters=parameters))
    return _REACT.format(tools="\n\n".join(lines), names=", ".join(names)) + f"\n\nQuestion: {question}"


def _assistant_text(message: Message, text: str, escape: Callable[[str], str], *, has_tools: bool) -> str:
    if not message.tool_calls:
        return f"Thought: I now know the final answer.\nFinal Answer: {text}" if has_tools else text
    actions = "".join(f"\nAction: {call.name}\nAction Input: {call.arguments}" for call in message.tool_calls)
    return (text if text.startswith("Thought:") else f"Thought: {text}") + escape(actions)


def fold(chat: Chat, escape: Callable[[str], str] = str) -> tuple[str, list[Exchange]]:
    """The system text and the exchanges. Where the makers' server refuses an order of roles, this merges in place.

    `escape` is for what moves into an assistant's text without being the model's own.
    """
    system: list[str] = []
    exchanges: list[Exchange] = []
    for index, message in enumerate(chat.messages):
        is_last = index == len(chat.messages) - 1
        continued = is_last and chat.ending == "continue"
        text = message.text.lstrip("\n") if continued else message.text.lstrip("\n").rstrip()
        current = exchanges[-1] if exchanges else None
        if message.role == "system" and current is None:
            system.append(text)
        elif message.role == "tool":
            if current is None or current.answer is None:
                raise InvalidRequest(
                    f"messages[{index}] is a result, but no call comes before it.", f"messages[{index}]"
                )
            current.answer += f"\nObservation: {escape(text)}" + "\nThought:" * is_last
            current.messages += 1
        elif message.role == "assistant":
            if current is None:
                exchanges.append(current := Exchange("", messages=0))
            text = _assistant_text(message, text, escape, has_tools=bool(chat.tools) and not continued)
            current.answer = text if current.answer is None else f"{current.answer}\n{text}"
            current.messages += 1
        elif current is not None and current.answer is None:
            current.question += f"\n\n{text}"
            current.messages += 1
        else:
            exchanges.append(Exchange(text))
    if not exchanges:
        raise InvalidRequest("The messages need at least one from the user.", "messages")
    return "\n\n".join(system) if system else _DEFAULT_SYSTEM, exchanges


def with_react_tools(chat: Chat, escape: Callable[[str], str]) -> Chat:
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
