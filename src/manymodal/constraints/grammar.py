"""Writes llguidance grammars for output formats and tool calls."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llguidance import grammar_from

from manymodal.constraints.lark import ANY_SPACE, ANY_TEXT, Lark, json_grammar, lacking, literal, spelled
from manymodal.constraints.literals import ARGUMENT_SPACING
from manymodal.constraints.pairs import PairsGrammar
from manymodal.constraints.schema import narrow
from manymodal.core.call_syntax import NAME, CallSyntax
from manymodal.core.options import OutputFormat
from manymodal.core.reply_structure import ReplyStructure
from manymodal.parsing.calls import harmony
from manymodal.parsing.calls.marked import arguments_key
from manymodal.parsing.lexemes import leading_space, visible_lexemes

# A space, or a line break with an indent: a model cannot get lost in whitespace.
_ANSWER_SPACING = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}"}
_JSON_TOKEN = re.compile(r'"[^"]*"|.', re.DOTALL)
_HARMONY_TEXT = lacking(harmony.START, harmony.CHANNEL, harmony.END)


def _narrowed(schema: Mapping[str, Any]) -> dict[str, Any]:
    narrowed = copy.deepcopy(dict(schema))
    narrow(narrowed)
    return narrowed


def format_grammar(output_format: OutputFormat) -> str:
    kind, definition = output_format.kind, output_format.definition
    if kind == "json":
        return json_grammar(_narrowed(definition), _ANSWER_SPACING)
    if kind == "choice":  # as one terminal, because a rule's alternatives are limited
        lark = Lark()
        return lark.source(lark.terminal(" | ".join(json.dumps(choice, ensure_ascii=False) for choice in definition)))
    return grammar_from(kind, definition)


def answer_grammar(output_format: OutputFormat, structure: ReplyStructure) -> str:
    """The format, after whatever the model writes to begin an answer."""
    if not (lead_in := _answer_lead_in(structure)):
        return format_grammar(output_format)
    lark = Lark()
    return lark.source(f"{lead_in} {lark.embed(format_grammar(output_format))}")


def _answer_lead_in(structure: ReplyStructure) -> str:
    if frame := structure.frame:
        return literal(frame.opener) + "?" * frame.only_after_reasoning
    return literal(structure.call_syntax.answer_lead_in) if structure.call_syntax else ""


def json_arguments_grammar(schema: Mapping[str, Any]) -> str:
    return json_grammar(_narrowed({"type": "object", **schema}), ARGUMENT_SPACING)


def arguments_grammar(schema: Mapping[str, Any], syntax: CallSyntax) -> str:
    lark = Lark()
    return lark.source(_arguments(lark, schema, syntax))


def _arguments(lark: Lark, schema: Mapping[str, Any], syntax: CallSyntax) -> str:
    narrowed = _narrowed({"type": "object", **schema})
    if syntax.pairs:
        return PairsGrammar(lark, narrowed, syntax.pairs, syntax.tail).rule()
    is_indented = syntax.head.startswith("{\n")
    return lark.embed(json_grammar(narrowed, _ANSWER_SPACING if is_indented else ARGUMENT_SPACING))


def without_grammar(marker: str) -> str:
    lark = Lark()
    return lark.source(lark.terminal(lacking(marker)))


def no_calls_grammar(syntax: CallSyntax, names: list[str]) -> str:
    if syntax.trigger or syntax.layout == "harmony":
        return without_grammar(syntax.trigger or harmony.RECIPIENT.replace(NAME, ""))
    lark = Lark()
    return lark.source(lark.terminal(_not_beginning_a_call(syntax, names)))


def calls_grammar(structure: ReplyStructure, schemas: Mapping[str, Any], answer: OutputFormat | None) -> str:
    """Calls to the tools whose schemas these are. Unless a call is required, the answer may come instead."""
    syntax, lark = structure.call_syntax, Lark()
    assert syntax
    arguments = {name: _arguments(lark, schema, syntax) for name, schema in schemas.items()}
    # With no marker to tell a call from an answer in JSON, the two must be cut into the same lexemes.
    by_token = bool(answer) and not syntax.opener and syntax.head.startswith("{")

    def call_after(opener: str) -> str:
        each = []
        for name, rule in arguments.items():
            head = f"{opener} ({' | '.join(_head(head, name) for head in syntax.heads)})"
            each.append(
                f"{head if by_token else lark.terminal(head)} {rule} {lark.terminal(spelled(syntax.tail_of(name)))}"
            )
        return lark.rule(" | ".join(each))

    call = call_after("")
    repeats = syntax.separator is not None and not structure.one_call
    more = f"({lark.terminal(spelled(syntax.separator or ''))} {call})*" * repeats
    closer = lark.terminal(spelled(syntax.closer))
    if not (structure.calls_required or answer):
        if syntax.trigger or syntax.layout == "harmony":
            return lark.source(_calls_among_text(lark, syntax, call, more, closer))
        # Text is told from a call only by the name, so the opener cannot be a lexeme of its own.
        first = call_after(f"{literal(syntax.lead_in) + '?' * bool(syntax.lead_in)} {spelled(syntax.opener)}")
        return lark.source(f"{first} {more} {closer} | {lark.terminal(_not_beginning_a_call(syntax, list(schemas)))}")

    # A line break may be the start of another call or of chatter, so the reply can end after one too.
    space = literal(leading_space(syntax.separator or "")) if repeats else ""
    lead_in = literal(syntax.lead_in) + "?" * (syntax.layout == "marked" and syntax.lead_in.isspace())
    start = f"{lead_in} {lark.terminal(spelled(syntax.opener))} {call} {more} {closer or space + '?' * bool(space)}"
    if answer and not structure.calls_required:
        answer = _without_key(answer, arguments_key(syntax.head)) if by_token else answer
        start += f" | {_answer_lead_in(structure)} {lark.embed(format_grammar(answer))}"
    return lark.source(start)


def _without_key(answer: OutputFormat, key: str) -> OutputFormat:
    """An answer that could go on as a call does would have llguidance follow two JSON grammars at once, and fail."""
    properties = answer.definition.get("properties", {}) if answer.kind == "json" else None
    if not isinstance(properties, dict) or key in properties:
        return answer
    schema = _narrowed(answer.definition)
    schema["properties"] = schema.get("properties", {}) | {key: False}
    return replace(answer, definition={"additionalProperties": True} | schema)


def _head(head: str, name: str) -> str:
    if not head.startswith("{"):
        return spelled(head.replace(NAME, name))
    tokens = [token.replace(NAME, literal(name)[1:-1]) for token in _JSON_TOKEN.findall(head)]
    return " ".join(spelled(token) + "?" * token.isspace() for token in tokens)


def _calls_among_text(lark: Lark, syntax: CallSyntax, call: str, more: str, closer: str) -> str:
    if syntax.layout == "harmony":
        final = lark.terminal(f"{literal(syntax.answer_lead_in)} {_HARMONY_TEXT}")
        preamble = f"{literal(harmony.PREAMBLE)} {_HARMONY_TEXT} {literal(harmony.END + harmony.NEXT_MESSAGE)}"
        return f"{lark.terminal(preamble)}? {call} | {final}" if syntax.answer_lead_in else final
    text = lark.terminal(ANY_TEXT)
    at_the_start = f" | {ANY_SPACE} {literal(syntax.trigger.strip())}" if syntax.layout != "marked" else ""
    opened = lark.lazy(f"{text} {literal(syntax.trigger)}{at_the_start}")
    first = f"{opened} {lark.terminal(spelled(syntax.opener.removeprefix(syntax.trigger)))} {call}"
    if closer:
        return f"({first} {more} {closer})* {text}"
    # Free text would swallow a separator, and leave the call after it unchecked, unless that holds the trigger.
    return (
        f"({first})* {text}" if not more or syntax.trigger in (syntax.separator or "") else f"{first} {more} | {text}"
    )


def _not_beginning_a_call(syntax: CallSyntax, names: list[str]) -> str:
    """Any text that the reader would not take for a call, however it is spaced."""
    named, beginnings = f"({' | '.join(map(literal, names))})", []
    for head in syntax.heads:
        before, _, after = (syntax.opener + head).partition(NAME)
        lexemes = [*map(spelled, visible_lexemes(before)), named, *map(spelled, visible_lexemes(after)[:1])]
        beginnings.append(" ".join(f"{ANY_SPACE} {lexeme}" for lexeme in lexemes))
    return f"{ANY_TEXT} & ~(({' | '.join(beginnings)}) {ANY_TEXT})"
