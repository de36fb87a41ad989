"""Reshapes a conversation, in place and in order, into one that a strict template takes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from manymodal.core.request import Message


@dataclass(frozen=True)
class TurnRules:
    """What a template renders faithfully."""

    leading_system: bool
    later_system: bool
    repeated_roles: bool
    leading_assistant: bool
    tool_turns: bool = False


def fit_turns(messages: Iterable[Message], rules: TurnRules) -> list[Message]:
    """Nothing moves to the top, which would spoil the prefix cache for the whole conversation."""
    turns: list[Message] = []
    for message in messages:
        if not rules.tool_turns:
            message = _tool_use_as_text(message)
        if message.role == "system":
            leading = not turns or turns[-1].role == "system"
            if not (rules.later_system or (leading and rules.leading_system)):
                message = replace(message, role="user")
        opens_dialogue = not turns or (len(turns) == 1 and turns[0].role == "system")
        if message.role == "assistant" and opens_dialogue and not rules.leading_assistant:
            turns.append(Message("user", ("",)))
        if turns and _must_merge(turns[-1], message, rules):
            earlier = turns.pop()
            message = replace(message, parts=(*earlier.parts, "\n\n", *message.parts))
        turns.append(message)
    return turns


def _tool_use_as_text(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))
    if not message.tool_calls:
        return message
    calls = "\n".join(
        f'<tool_call>\n{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}\n</tool_call>'
        for call in message.tool_calls
    )
    return replace(message, parts=(*message.parts, "\n" + calls if message.text else calls), tool_calls=())


def _must_merge(earlier: Message, later: Message, rules: TurnRules) -> bool:
    if earlier.role != later.role or later.role == "tool" or earlier.tool_calls:
        return False
    return not (rules.later_system if later.role == "system" else rules.repeated_roles)
