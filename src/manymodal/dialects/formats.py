"""Output formats, under OpenAI's and vLLM's names."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic_core import from_json

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.options import OutputFormat
from manymodal.dialects.body import Fields
from manymodal.dialects.tools import check_size

_ANY_OBJECT = {"type": "object"}


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and len(value) > limits.SCHEMA_BYTES:
        raise ValueError(f"It takes {len(value)} bytes; the limit is {limits.SCHEMA_BYTES}")
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


Schema = Annotated[dict[str, Any] | None, BeforeValidator(_parsed)]
Choices = Annotated[list[str] | None, Field(min_length=1, fail_fast=True)]


class _NamedSchema(Fields):
    schema_: Schema = Field(None, alias="schema")
    strict: bool = True


class ResponseFormat(_NamedSchema):
    """Chat nests the schema. Responses and Messages put it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    json_schema: _NamedSchema = _NamedSchema()

    def translate(self, param: str) -> OutputFormat | None:
        if self.type == "text":
            return None
        schema = self.schema_ if self.json_schema.schema_ is None else self.json_schema.schema_
        if schema is None and self.type == "json_schema":
            raise InvalidRequest(f"{param} has type 'json_schema' but no 'schema'.", param)
        check_size(schema, param)
        strict = self.strict and self.json_schema.strict
        return OutputFormat("json", _ANY_OBJECT if schema is None else schema, param, strict)


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    json_: Schema = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices = None
    grammar: str | None = None


class FormatFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: Choices = None
    guided_grammar: str | None = None

    def output_format(self) -> OutputFormat | None:
        nested = self.structured_outputs
        offered = [
            OutputFormat("json", nested.json_, "structured_outputs"),
            OutputFormat("json", _ANY_OBJECT if nested.json_object else None, "structured_outputs"),
            OutputFormat("regex", nested.regex, "structured_outputs"),
            OutputFormat("choice", nested.choice, "structured_outputs"),
            OutputFormat("grammar", nested.grammar, "structured_outputs"),
            OutputFormat("json", self.guided_json, "guided_json"),
            OutputFormat("regex", self.guided_regex, "guided_regex"),
            OutputFormat("choice", self.guided_choice, "guided_choice"),
            OutputFormat("grammar", self.guided_grammar, "guided_grammar"),
            self.response_format.translate("response_format") if self.response_format else None,
        ]
        given = [one for one in offered if one and one.definition is not None]
        if len(given) > 1:
            names = " and ".join(one.param for one in given)
            raise InvalidRequest(f"Only one output format can apply, but there are {names}.", given[1].param)
        for one in given:
            check_size(one.definition, one.param)
        return given[0] if given else None
