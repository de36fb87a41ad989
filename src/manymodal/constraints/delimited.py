"""Terminals for raw text that only a marker ends.

llguidance soon gives up on a counted repeat that is intersected with "holds no marker", and most lengths are limited.
So these keep the marker out in cheaper ways, and are meant for lazy lexemes, which end at their first match.
"""

from manymodal.constraints.lark import ANY_TEXT, literal
from manymodal.constraints.raw_strings import raw_string_terminal
from manymodal.constraints.schema_walk import Schema

_LENGTHS = {"minLength", "maxLength"}
_ROOMY = 8  # a range of lengths so wide that losing its top few does no harm


def _one_of(characters: str, *, negated: bool = False) -> str:
    return "[" + "^" * negated + "".join(rf"\x{{{ord(character):x}}}" for character in characters) + "]"


def without_characters(schema: Schema, characters: str) -> str:
    counted = f"/{_one_of(characters, negated=True)}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    rules = {key: value for key, value in schema.items() if key not in _LENGTHS}
    return counted if len(rules) == 1 else f"({raw_string_terminal(rules)} & {counted})"


def ended_by(schema: Schema, marker: str, pad: str = "") -> str:
    """A string and then the marker. The model may put `pad` between them, which the reader takes away."""
    ending = f"{literal(pad)}{'?' * bool(pad)} {literal(marker)}"
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if schema.keys() <= {"type", *_LENGTHS} and (not least or most is None or most >= _ROOMY * least):
        # The first match could come too late only if the marker began within the least length.
        risky = marker[0] + pad
        safe = f"{_one_of(risky, negated=True)}|{_one_of(risky)}{_one_of(risky + marker[1:2], negated=True)}"
        start = f"({safe if len(marker) > 1 else _one_of(risky, negated=True)}){{{least}}}" * bool(least)
        return f"(/{start}(?s:.{{0,{'' if most is None else most - 2 * least}}})/ {ending})"
    if most is not None and not schema.keys() & {"enum", "const"}:
        return f"({without_characters(schema, marker[0] + pad)} {ending})"
    text = raw_string_terminal(schema)
    if pad:
        text = f"({text} {literal(pad)} | ({text} & ~({ANY_TEXT} {literal(pad)})))"
    return f"(({text} {literal(marker)}) & ~({ANY_TEXT} {literal(marker)} /(?s:.+)/))"
