"""Reads the calls of any syntax that sets them off with markers, or that begins a reply with them."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from manymodal.core.call_syntax import NAME, CallSyntax
from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.json_text import dump_arguments, load_object
from manymodal.parsing.calls.pairs import PairsReader
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript

Call = tuple[str, dict[str, Any] | None]

# A model that loops may begin one call after another and end none. Each would be read to the end of the reply.
_REREAD_CHARACTERS = 100_000
_NAME_KEY = re.compile(rf'"([^"]+)"\s*:\s*"{NAME}"')
_LAST_KEY = re.compile(r'"([^"]+)"\s*:\s*$')


def arguments_key(head: str) -> str:
    """In a head that opens a JSON object."""
    return match[1] if (match := _LAST_KEY.search(head)) else ""


def read(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
    syntax = structure.call_syntax
    assert syntax
    if structure.formatted or not syntax.trigger:  # calls either begin the reply, or are not there
        found = yield from _read_calls(text, out, structure)
        if not (found and structure.one_call):
            yield from text.until(sink=out.add_text)
        return
    triggers = dict.fromkeys(one.trigger for one in _spellings(structure))
    while trigger := (yield from text.until(*triggers, sink=out.add_text)):
        text.at -= len(trigger)
        if text.reread > _REREAD_CHARACTERS + 4 * text.at or not (yield from _read_calls(text, out, structure)):
            text.at += len(trigger)
            out.add_text(trigger)
        elif structure.one_call:
            return


def _spellings(structure: ReplyStructure) -> tuple[CallSyntax, ...]:
    syntax = structure.call_syntax
    assert syntax
    return (syntax,) if structure.calls_enforced else (syntax, *syntax.variants)


def _read_calls(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[bool]:
    """From the opener to the closer. If no call is there, nothing is passed."""
    (first, *_), start = (known := _spellings(structure)), text.at
    if not (syntax := (yield from _read_any(text, out, structure, {one: one.opener for one in known}))):
        is_sure = structure.calls_required or (first.trigger and text.text.startswith(first.trigger, start))
        return bool(is_sure) and _drop_unnamed_call(text, structure)
    # Llama puts a semicolon or a line break between calls, although its template cannot.
    separators = [syntax.separator] if syntax.separator is not None else [f";{syntax.opener}", syntax.opener]
    may_go_on = not structure.one_call and (syntax.separator is not None or not structure.calls_enforced)
    alike = [one for one in known if one.opener == syntax.opener]
    while may_go_on and out.call_is_whole:
        for separator in separators:
            if may_go_on := bool((yield from _read_any(text, out, structure, dict.fromkeys(alike, separator)))):
                break
    if not (structure.one_call or _drop_unnamed_call(text, structure)):
        yield from text.take_loosely(syntax.closer, may_end_after=0)
        _drop_unnamed_call(text, structure)
    return True


def _read_any(
    text: Scanner, out: Transcript, structure: ReplyStructure, leads: Mapping[CallSyntax, str]
) -> Step[CallSyntax | None]:
    for syntax, lead in leads.items():
        if (yield from _read_call(text, out, structure, syntax, lead)):
            return syntax
    return None


def _drop_unnamed_call(text: Scanner, structure: ReplyStructure) -> bool:
    """The markers of an enforced call that was cut off before its name are no text of the answer."""
    if dropped := structure.calls_enforced and text.cut_short and text.ran_out:
        text.at = len(text.text)
    return dropped


def _read_call(text: Scanner, out: Transcript, structure: ReplyStructure, syntax: CallSyntax, lead: str) -> Step[bool]:
    start = text.at
    if not (yield from text.take_loosely(lead)):
        return False
    if structure.calls_enforced:
        if name := (yield from _read_head(text, syntax, structure)):
            out.start_call(name)
            yield from _stream_arguments(text, out, syntax, syntax.tail_of(name), structure.tools[name])
            return True
    else:
        read_whole = _read_envelope if syntax.head.startswith("{") else _read_named
        call = yield from read_whole(text, syntax, structure)
        if call and (arguments := dump_arguments(call[1])):
            out.add_call(call[0], arguments)
            return True
    text.reread += text.at - start
    text.at = start
    return False


def _read_head(text: Scanner, syntax: CallSyntax, structure: ReplyStructure) -> Step[str | None]:
    ran_out = False
    for name, head in itertools.product(sorted(structure.tools, key=len, reverse=True), syntax.heads):
        if (yield from text.take_loosely(head, name)):
            return name
        ran_out |= text.ran_out
    text.ran_out = ran_out
    return None


def _stream_arguments(text: Scanner, out: Transcript, syntax: CallSyntax, tail: str, schema: Any) -> Step[None]:
    """A grammar vouches for them."""
    if syntax.pairs:
        reader = PairsReader(text, syntax.pairs, tail, schema, forgiving=False)
        out.call_is_whole = yield from reader.read(out.add_arguments)
    else:
        yield from text.skip_space()
        out.call_is_whole = (yield from text.json_object(out.add_arguments)) is not None
    if not out.call_is_whole or not (syntax.pairs or (yield from text.take_loosely(tail))):
        yield from text.until()


def _read_named(text: Scanner, syntax: CallSyntax, structure: ReplyStructure) -> Step[Call | None]:
    if not (name := (yield from _read_head(text, syntax, structure))):
        return None
    tail = syntax.tail_of(name)
    if syntax.pairs:
        pieces: list[str] = []
        reader = PairsReader(text, syntax.pairs, tail, structure.tools[name], forgiving=True)
        return (name, load_object("".join(pieces))) if (yield from reader.read(pieces.append)) else None
    if tail.strip() and (yield from text.take_loosely(tail)):
        return name, {}
    yield from text.skip_space()
    body = yield from text.json_object()
    return (name, load_object(body)) if body and (yield from text.take_loosely(tail, may_end_after=0)) else None


def _read_envelope(text: Scanner, syntax: CallSyntax, structure: ReplyStructure) -> Step[Call | None]:
    """A JSON object that holds both the name and the arguments, whose keys may come in any order."""
    yield from text.skip_space()
    fields = load_object((yield from text.json_object()) or "")
    call = fields and _call_in(fields, syntax.head)
    if not call or call[0] not in structure.tools:
        return None
    return call if (yield from text.take_loosely(syntax.tail.rpartition("}")[2], may_end_after=0)) else None


def _call_in(fields: dict[str, Any], head: str) -> Call | None:
    if not (name_keys := _NAME_KEY.findall(head)):  # the name is the only key
        (name, arguments), *others = fields.items()
        return (name, arguments) if isinstance(arguments, dict) and not others else None
    while (inner := [value for value in fields.values() if isinstance(value, dict)]) and name_keys[0] not in fields:
        fields = inner[0]  # as in {"type": "function", "function": {...}}
    name = fields.pop(name_keys[0], None)
    given = [fields.pop(key) for key in (arguments_key(head), "arguments", "parameters") if key in fields]
    arguments = given[0] if given else None
    if isinstance(arguments, str):
        arguments = load_object(arguments or "{}")
    elif arguments is None and not fields:  # other keys would be arguments in the wrong place
        arguments = {}
    return (name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else None
