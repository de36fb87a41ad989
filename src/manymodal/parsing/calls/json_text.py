"""JSON as models write it, and as clients must get it."""

import json
from typing import Any, NoReturn


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def load_object(text: str) -> dict[str, Any] | None:
    """Line breaks inside strings are forgiven, since models write them."""
    try:
        value = json.loads(text, strict=False, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def dump_arguments(arguments: dict[str, Any] | None) -> str | None:
    try:
        return (
            None if arguments is None else json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        )
    except (ValueError, RecursionError):  # a number too large, or half a surrogate pair
        return None


def dump_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
