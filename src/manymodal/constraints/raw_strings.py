"""A string's schema as a Lark terminal, for models that write an argument between tags, with no quotes or escapes."""

import json
from typing import Any

_DATE = "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOUR_AND_MINUTE})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[A-Za-z0-9_%+'-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = "|".join(
    (f"({_GROUP}:){{{before}}}:" if before else "::")
    + f"(({_GROUP}:){{0,{max(6 - before, 0)}}}{_GROUP})?" * (before < 7)
    for before in range(8)
)
_IPV6 = f"(({_GROUP}:){{7}}{_GROUP}|{_SHORT_IPV6})"
_PLAIN = rf"([A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"({_PLAIN}|[:@])"
_AUTHORITY = rf"(({_PLAIN}|:)*@)?({_PLAIN}*|\[{_IPV6}\])(:[0-9]+)?"
_PATH = rf"(\/\/{_AUTHORITY}(\/{_SEGMENT}*)*|\/?({_SEGMENT}+(\/{_SEGMENT}*)*)?)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(\?({_SEGMENT}|[\/?])*)?(#({_SEGMENT}|[\/?])*)?",
}
_LONGEST_HOSTNAME = 253
_NOT_EXPRESSIBLE = {"$ref", "$dynamicRef", "$recursiveRef", "oneOf", "not", "if"}


def raw_string_terminal(schema: Any) -> str:
    """The strings that a narrowed schema allows. The result is one operand, so it can be combined with others."""
    if not _allows_strings(schema):
        raise ValueError("it allows no string")
    schema = {} if schema is True else schema
    if found := sorted(schema.keys() & _NOT_EXPRESSIBLE):
        raise ValueError(f"'{found[0]}' is not supported in a string that is written without quotes")
    parts = [_any_of(list(map(_literal, _strings(schema[key], key)))) for key in ("enum", "const") if key in schema]
    if "pattern" in schema:
        parts.append(f"/({str(schema['pattern'])[1:-1]})/")  # narrowing has anchored it, and escaped its slashes
    if "format" in schema:
        if str(schema["format"]) not in _FORMATS:
            raise ValueError(f"the format '{str(schema['format'])[:100]}' is unknown")
        parts.append(f"/{_FORMATS[schema['format']]}/")
        parts += [_of_length(0, _LONGEST_HOSTNAME)] * (schema["format"] == "hostname")
    if not all(isinstance(schema.get(key, []), list) for key in ("allOf", "anyOf")):
        raise ValueError("allOf and anyOf must be lists")
    parts += map(raw_string_terminal, schema.get("allOf", ()))
    if "anyOf" in schema:
        parts.append(_any_of([raw_string_terminal(one) for one in schema["anyOf"] if _allows_strings(one)]))
    if not parts or schema.keys() & {"minLength", "maxLength"}:
        parts.append(_of_length(schema.get("minLength", 0), schema.get("maxLength")))
    return f"({' & '.join(parts)})"


def _allows_strings(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    kinds = schema.get("type", "string")
    has_string = "string" in kinds if isinstance(kinds, list) else kinds == "string"
    return has_string and all(_strings(schema[key], key) for key in ("enum", "const") if key in schema)


def _strings(value: Any, keyword: str) -> list[str]:
    return [
        one for one in (value if keyword == "enum" and isinstance(value, list) else [value]) if isinstance(one, str)
    ]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _any_of(options: list[str]) -> str:
    if not options:
        raise ValueError("it allows no string")
    return f"({' | '.join(options)})"


def _of_length(least: Any, most: Any) -> str:
    if type(least) is not int or least < 0 or not (most is None or (type(most) is int and most >= least)):
        raise ValueError("minLength and maxLength must be whole numbers, in that order")
    return "/(?s:.*)/" if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
