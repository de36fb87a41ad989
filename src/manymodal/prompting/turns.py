"""Reshapes a conversation, in place and in order, into one that a strict template takes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from manymodal.core.request import Message, Part


@dataclass(frozen=True)
class TurnRules:
    """What a template renders faithfully."""

    leading_system: bool
    later_system: bool
    repeated_roles: bool
    leading_assistant: bool


def fit_turns(messages: Iterable[Message], rules: TurnRules) -> list[Message]:
    """Nothing moves to the top, which would spoil the prefix cache for the whole conversation."""
    turns: list[Message] = []
    parts: list[list[Part]] = []
    for message in messages:
        if message.role == "system":
            leading = not turns or turns[-1].role == "system"
            if not (rules.later_system or (leading and rules.leading_system)):
                message = replace(message, role="user")
        opens_dialogue = not turns or (len(turns) == 1 and turns[0].role == "system")
        if message.role == "assistant" and opens_dialogue and not rules.leading_assistant:
            turns.append(Message("user", ("",)))
            parts.append([""])
        if turns and _must_merge(turns[-1], message, rules):
            reasoning = "\n\n".join(filter(None, [turns[-1].reasoning, message.reasoning]))
            turns[-1] = replace(message, reasoning=reasoning or None)
            parts[-1] += ["\n\n", *message.parts]
        else:
            turns.append(message)
            parts.append(list(message.parts))
    return [replace(turn, parts=tuple(merged)) for turn, merged in zip(turns, parts, strict=True)]


def _must_merge(earlier: Message, later: Message, rules: TurnRules) -> bool:
    if earlier.role != later.role or later.role == "tool" or earlier.tool_calls:
        return False
    return not (rules.later_system if later.role == "system" else rules.repeated_roles)
