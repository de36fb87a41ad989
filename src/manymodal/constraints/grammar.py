"""Writes llguidance grammars for output formats and tool calls."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from llguidance import grammar_from

from manymodal.constraints.schema import narrow
from manymodal.core.options import OutputFormat
from manymodal.parsing.calls.syntax import CallSyntax

# A space, or a line break with an indent: a model cannot get lost in whitespace.
_ANSWER_SPACE = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,20}"}
_ARGUMENT_SPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "TEXT: /(?s:.*)/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json(schema: Mapping[str, Any], space: Mapping[str, Any]) -> dict[str, Any]:
    narrowed = copy.deepcopy(dict(schema))
    narrow(narrowed)
    return narrowed | {"x-guidance": space}


def _whole(rules: Sequence[str], *parts: Mapping[str, Any]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *parts]})


def format_grammar(output_format: OutputFormat) -> str:
    kind, definition = output_format.kind, output_format.definition
    if kind == "json":
        return json.dumps({"grammars": [{"json_schema": _json(definition, _ANSWER_SPACE)}]})
    if kind == "choice":  # as one terminal, because a rule's alternatives are limited
        return _whole(["start: CHOICE", "CHOICE: " + " | ".join(json.dumps(c, ensure_ascii=False) for c in definition)])
    return grammar_from(kind, definition)


def arguments_grammar(schema: Mapping[str, Any]) -> str:
    return json.dumps({"grammars": [{"json_schema": _json({"type": "object", **schema}, _ARGUMENT_SPACE)}]})


def _named(name: str, grammar: str) -> dict[str, Any]:
    (part,) = json.loads(grammar)["grammars"] if grammar.startswith("{") else [{"lark_grammar": grammar}]
    return {**part, "name": name}


def no_calls_grammar(syntax: CallSyntax) -> str:
    return _whole(["start: FREE", f"FREE: TEXT & ~(TEXT {_literal(syntax.opener)} TEXT)", _ANY_TEXT])


def calls_grammar(
    syntax: CallSyntax,
    arguments: Mapping[str, str],
    *,
    parallel: bool,
    otherwise: Literal["nothing", "text"] | OutputFormat,
) -> str:
    """`arguments` holds each tool's grammar. `otherwise` is what the model may write instead of calls."""
    parts = [_named(f"tool{index}", grammar) for index, grammar in enumerate(arguments.values())]
    calls = " | ".join(f"{_literal(syntax.head(name))} @tool{index}" for index, name in enumerate(arguments))
    rules = [f"call: ({calls}) {_literal(syntax.tail)}"]
    opener, separator, closer = _literal(syntax.opener), _literal(syntax.separator), _literal(syntax.closer)
    if otherwise == "text":
        # Where a separator holds the opener, the text between calls covers it.
        more = f"({separator} call)*" * (parallel and syntax.opener not in syntax.separator)
        other = f" | /{syntax.opener_at_the_start}/" if syntax.opener_at_the_start else ""
        rules += [f"start: (opened call {more} {closer})* TEXT", f"opened[lazy]: TEXT {opener}{other}", _ANY_TEXT]
        return _whole(rules, *parts)
    # A line break may be the start of another call or of chatter, so the reply can end after one too.
    more = f"({separator} call)*" * parallel
    ending = closer or '"\\n"?' * parallel
    start = f"start: {_literal(syntax.lead_in)} {opener} call {more} {ending}"
    if isinstance(otherwise, OutputFormat):
        start += f" | {_literal(syntax.answer_lead_in)} @answer"
        parts.append(_named("answer", format_grammar(otherwise)))
    return _whole([start, *rules], *parts)
