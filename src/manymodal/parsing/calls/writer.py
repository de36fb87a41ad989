"""Writes calls as a model would, for a template that has no place for them."""

from collections.abc import Sequence

from manymodal.core.call_syntax import CALL_ID, INDEX, KEY, TYPE_WORD, CallSyntax, PairSyntax
from manymodal.core.request import ToolCall
from manymodal.parsing.calls.argument_types import type_of_value
from manymodal.parsing.calls.json_text import dump_value, load_object


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    written = []
    for index, call in enumerate(calls):
        head, tail = (
            part.replace(CALL_ID, f"call{index:05}").replace(INDEX, str(index))
            for part in (syntax.head_of(call.name), syntax.tail_of(call.name))
        )
        written.append(head + (_pairs(syntax.pairs, call.arguments) if syntax.pairs else call.arguments or "{}") + tail)
    separator = f"{syntax.closer}\n{syntax.opener}" if syntax.separator is None else syntax.separator
    return syntax.opener + separator.join(written) + syntax.closer


def _pairs(pairs: PairSyntax, arguments: str) -> str:
    written = []
    for key, value in (load_object(arguments) or {}).items():
        opener, text = pairs.value_opener.replace(TYPE_WORD, type_of_value(value)), dump_value(value)
        if isinstance(value, str) and not pairs.is_python:
            opener, text = pairs.string_opener or opener, pairs.quote + value + pairs.quote
        written.append(pairs.key_opener + key + opener.replace(KEY, key) + text + pairs.value_closer.replace(KEY, key))
    return pairs.joiner.join(written)
