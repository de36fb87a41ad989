"""Reading a JSON body, with errors that name the field and never repeat its value."""

import json
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, ValidationError, model_validator

from manymodal.core import limits
from manymodal.core.errors import BodyTooLarge, InvalidRequest

T = TypeVar("T")
_HOLD_PARTS = ("content", "output", "summary", "tool_calls", "tools")


def _parts_within(items: Any) -> int:
    holders = (item for item in items if isinstance(item, dict)) if isinstance(items, list) else ()
    lists = (part for item in holders for key in _HOLD_PARTS if isinstance(part := item.get(key), list))
    return sum(len(parts) + _parts_within(parts) for parts in lists)


def _not_too_long(items: Any) -> Any:
    """Counted first, since pydantic would count only after checking each."""
    if isinstance(items, list) and len(items) > limits.MESSAGES:
        raise ValueError(f"There are {len(items)} items; the limit is {limits.MESSAGES}")
    if (parts := _parts_within(items)) > limits.PARTS:
        raise ValueError(f"There are {parts} parts and calls in all; the limit is {limits.PARTS}")
    return items


Items = Annotated[list[T], FailFast(), BeforeValidator(_not_too_long)]
# A call's arguments are JSON in a string, but some clients replay them as an object.
Arguments = Annotated[str, BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)]


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


class Fields(BaseModel):
    """A JSON object in which null means absent, and unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        _check_bulk(raw)
        try:
            body = cls.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise refusal(error) from None
        variables = getattr(body, "chat_template_kwargs", None)
        if getattr(body, "chat_template", None) is not None:
            raise InvalidRequest("A request cannot bring its own chat template.", "chat_template")
        if isinstance(variables, dict) and "chat_template" in variables:
            raise InvalidRequest("A request cannot bring its own chat template.", "chat_template_kwargs")
        return body


def _check_bulk(raw: bytes) -> None:
    """Parsing many small values takes a hundred times their bytes. Marks inside strings count too, which is quick."""
    if len(raw) <= limits.JSON_OBJECTS:
        return
    if (count := raw.count(b"{") + raw.count(b"[")) > limits.JSON_OBJECTS:
        raise BodyTooLarge(f"The request body holds {count} opening brackets; the limit is {limits.JSON_OBJECTS}.")
    if (count := raw.count(b'":')) > limits.JSON_KEYS:
        raise BodyTooLarge(f"The request body holds {count} keys; the limit is {limits.JSON_KEYS}.")
    if (count := raw.count(b",")) > limits.JSON_VALUES:
        raise BodyTooLarge(f"The request body holds {count} commas; the limit is {limits.JSON_VALUES}.")


def refusal(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_input=False)[0]
    reason = fault["msg"].removeprefix("Value error, ")
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in fault["loc"] if step != "[key]"
    )
    if not path:
        return InvalidRequest(f"The request body must be a JSON object. {reason}.")
    path = path.removeprefix(".")
    # Only within messages is the place more use to a client than the field's name.
    return InvalidRequest(f"{path}: {reason}.", path if path.startswith("messages") else str(fault["loc"][0]))
