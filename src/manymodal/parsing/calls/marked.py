"""Reads the calls of any syntax that sets them off with markers, or that begins a reply with them."""

import re
from typing import Any

from manymodal.core.call_syntax import NAME, CallSyntax
from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls.json_text import dump_arguments, load_object
from manymodal.parsing.calls.pairs import read_pairs
from manymodal.parsing.calls.scanner import Scanner, Step
from manymodal.parsing.calls.transcript import Transcript

Call = tuple[str, dict[str, Any] | None]

_NAME_KEY = re.compile(rf'"([^"]+)"\s*:\s*"{NAME}"')
_LAST_KEY = re.compile(r'"([^"]+)"\s*:\s*$')


def read(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[None]:
    syntax = structure.call_syntax
    assert syntax
    if structure.formatted or not syntax.trigger:  # calls either begin the reply, or are not there
        found = yield from _read_calls(text, out, structure)
        if not (found and structure.one_call):
            yield from text.until(sink=out.add_text)
        return
    while (yield from text.until(syntax.trigger, sink=out.add_text)):
        text.at -= len(syntax.trigger)
        if not (yield from _read_calls(text, out, structure)):
            text.at += len(syntax.trigger)
            out.add_text(syntax.trigger)
        elif structure.one_call:
            return


def _read_calls(text: Scanner, out: Transcript, structure: ReplyStructure) -> Step[bool]:
    """From the opener to the closer. If no call is there, nothing is passed."""
    first, start = structure.call_syntax, text.at
    assert first
    for syntax in (first,) if structure.calls_enforced else (first, *first.variants):
        if (yield from _read_call(text, out, structure, syntax, syntax.opener)):
            break
    else:
        is_sure = structure.calls_required or (first.trigger and text.text.startswith(first.trigger, start))
        return bool(is_sure) and _drop_unnamed_call(text, structure)
    # Llama puts a semicolon between calls, although its template cannot.
    separator = syntax.separator if syntax.separator is not None else f";{syntax.opener}"
    may_go_on = syntax.separator is not None or not structure.calls_enforced
    while may_go_on and out.call_is_whole and not structure.one_call:
        if not (yield from _read_call(text, out, structure, syntax, separator)):
            break
    if not (structure.one_call or _drop_unnamed_call(text, structure)):
        yield from text.take_loosely(syntax.closer, may_end_after=0)
        _drop_unnamed_call(text, structure)
    return True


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
            yield from _stream_arguments(text, out, syntax, structure.tools[name])
            return True
    else:
        read_whole = _read_envelope if syntax.head.startswith("{") else _read_named
        call = yield from read_whole(text, syntax, structure)
        if call and (arguments := dump_arguments(call[1])):
            out.add_call(call[0], arguments)
            return True
    text.at = start
    return False


def _read_head(text: Scanner, syntax: CallSyntax, structure: ReplyStructure) -> Step[str | None]:
    ran_out = False
    for name in sorted(structure.tools, key=len, reverse=True):
        if (yield from text.take_loosely(syntax.head, name)):
            return name
        ran_out |= text.ran_out
    text.ran_out = ran_out
    return None


def _stream_arguments(text: Scanner, out: Transcript, syntax: CallSyntax, schema: Any) -> Step[None]:
    """A grammar vouches for them."""
    if syntax.pairs:
        out.call_is_whole = yield from read_pairs(text, out.add_arguments, syntax.pairs, syntax.tail, schema)
    else:
        yield from text.skip_space()
        out.call_is_whole = (yield from text.json_object(out.add_arguments)) is not None
    if not out.call_is_whole or not (syntax.pairs or (yield from text.take_loosely(syntax.tail))):
        yield from text.until()


def _read_named(text: Scanner, syntax: CallSyntax, structure: ReplyStructure) -> Step[Call | None]:
    if not (name := (yield from _read_head(text, syntax, structure))):
        return None
    if syntax.pairs:
        pieces: list[str] = []
        is_whole = yield from read_pairs(text, pieces.append, syntax.pairs, syntax.tail, structure.tools[name])
        return (name, load_object("".join(pieces))) if is_whole else None
    if syntax.tail.strip() and (yield from text.take_loosely(syntax.tail)):
        return name, {}
    yield from text.skip_space()
    body = yield from text.json_object()
    return (name, load_object(body)) if body and (yield from text.take_loosely(syntax.tail, may_end_after=0)) else None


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
    given = [fields.pop(key) for key in (*_LAST_KEY.findall(head), "arguments", "parameters") if key in fields]
    arguments = given[0] if given else None
    if isinstance(arguments, str):
        arguments = load_object(arguments or "{}")
    elif arguments is None and not fields:  # other keys would be arguments in the wrong place
        arguments = {}
    return (name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else None
