"""Reading a JSON body, with errors that name the field and never repeat its value."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, InitErrorDetails

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.dialects.json_reader import checked_weight, read_json

T = TypeVar("T")
_HOLD_PARTS = ("content", "output", "summary", "tool_calls", "tools")
_KNOWN_OBJECT_BYTES = 1200
_IN_JSONS_WORDS = {
    "list_type": "Input should be a valid array",
    **dict.fromkeys(("dict_type", "model_type"), "Input should be an object"),
}

_known_objects: ContextVar[Iterator[int] | None] = ContextVar("counts the body's known objects", default=None)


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


Items = Annotated[list[T], BeforeValidator(_not_too_long)]
# A call's arguments are JSON in a string, but some clients replay them as an object.
Arguments = Annotated[str, BeforeValidator(lambda x: json.dumps(x) if isinstance(x, dict) else x)]


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _fail_fast(schema: Any) -> None:
    """Otherwise pydantic makes an error of a kilobyte for every bad item."""
    if isinstance(schema, list | tuple):
        for inner in schema:
            _fail_fast(inner)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "set", "frozenset", "dict"):
            schema["fail_fast"] = True
        for key, inner in schema.items():
            if key == "fields" and isinstance(inner, dict):
                _fail_fast(list(inner.values()))
            elif str(key).endswith("schema") or key in ("choices", "steps"):
                _fail_fast(inner)


@functools.cache
def _longest(kind: type[BaseModel]) -> dict[str, int]:
    return {
        field.alias or name: rule.max_length
        for name, field in kind.model_fields.items()
        for rule in field.metadata
        if getattr(rule, "max_length", None) is not None
    }


class Fields(BaseModel):
    """A JSON object in which null means absent, and unknown keys are ignored.

    Every list and dict in it has its `max_length` checked before its items, and ends at its first bad item.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        with contextlib.suppress(LookupError):  # a class that holds itself is seen again once it is whole
            _fail_fast(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _bound_and_drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (counter := _known_objects.get()) and next(counter) >= limits.KNOWN_OBJECTS:
            raise InvalidRequest(f"The request holds more than {limits.KNOWN_OBJECTS} messages, parts and the like.")
        if len(data) > limits.KEYS_IN_A_KNOWN_OBJECT:
            raise ValueError(f"There are {len(data)} keys; the limit is {limits.KEYS_IN_A_KNOWN_OBJECT}")
        for name, most in _longest(cls).items():
            if isinstance(items := data.get(name), list | dict) and len(items) > most:
                reason = ValueError(f"There are {len(items)} items; the limit is {most}")
                fault = InitErrorDetails(type="value_error", loc=(name,), input=None, ctx={"error": reason})
                raise ValidationError.from_exception_data(cls.__name__, [fault])
        return {key: value for key, value in data.items() if value is not None}


class Body(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes, reserve: Callable[[int], None] = lambda _: None) -> Self:
        """`reserve` is told of the memory that the body takes, and may refuse it."""
        reserve(checked_weight(raw))
        counting = _known_objects.set(counter := count())
        try:
            body = cls._validated(raw.removeprefix(b"\xef\xbb\xbf"))
        finally:
            _known_objects.reset(counting)
        reserve(next(counter) * _KNOWN_OBJECT_BYTES)
        variables = getattr(body, "chat_template_kwargs", None)
        if getattr(body, "chat_template", None) is not None:
            raise InvalidRequest("A request cannot bring its own chat template.", "chat_template")
        if isinstance(variables, dict) and "chat_template" in variables:
            raise InvalidRequest("A request cannot bring its own chat template.", "chat_template_kwargs")
        return body

    @classmethod
    def _validated(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(read_json(raw))
        except ValidationError as error:
            refused = refusal(error)
        except ValueError as error:
            refused = InvalidRequest(f"The request body must be a JSON object. Invalid JSON: {error}.")
        try:
            raise refused  # out here, so that it does not keep the parsed body alive as its context
        finally:
            del refused


def refusal(error: ValidationError) -> InvalidRequest:
    fault = error.errors(include_input=False)[0]
    reason = _IN_JSONS_WORDS.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    path = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in fault["loc"] if step != "[key]"
    )
    if not path and fault["type"] == "value_error":
        return InvalidRequest(f"{reason}.")
    if not path:
        return InvalidRequest(f"The request body must be a JSON object. {reason}.")
    path = path.removeprefix(".")
    # Only within messages is the place more use to a client than the field's name.
    return InvalidRequest(f"{path}: {reason}.", path if path.startswith("messages") else str(fault["loc"][0]))
