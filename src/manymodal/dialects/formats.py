"""Output formats, under OpenAI's and vLLM's names."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.core.options import OutputFormat
from manymodal.dialects.body import Fields
from manymodal.dialects.json_reader import checked_weight, read_json
from manymodal.dialects.tools import check_size

_ANY_OBJECT = {"type": "object"}
_RULE_WITH_PARAMETER = re.compile(r"::\s*_(?!\w)")
_LONGEST_SPACE = 256
_GBNF_RULES_TIMES_CHARACTERS = 100_000_000


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if len(value) > limits.SCHEMA_BYTES:
        raise ValueError(f"It takes {len(value)} bytes; the limit is {limits.SCHEMA_BYTES}")
    checked_weight(raw := value.encode())
    return read_json(raw)


def _bounded_grammar(source: str) -> str:
    """llguidance's own limits miss these. A parameter can loop for ever, and reading GBNF takes quadratic time."""
    if len(source) > limits.SCHEMA_BYTES:
        raise ValueError(f"It takes {len(source)} bytes; the limit is {limits.SCHEMA_BYTES}")
    if any(len(space[0]) > _LONGEST_SPACE for space in re.finditer(r"\s\s+", source)):
        raise ValueError(f"It has more than {_LONGEST_SPACE} characters of whitespace in a row")
    if _RULE_WITH_PARAMETER.search(source):
        raise ValueError("Rules with a parameter, such as 'name::_', are not supported")
    if source.count("::=") * len(source) > _GBNF_RULES_TIMES_CHARACTERS:
        raise ValueError("It has too many rules for GBNF of this length. Write it in Lark")
    return source


GrammarSource = Annotated[str, AfterValidator(_bounded_grammar)]
Schema = Annotated[dict[str, Any] | None, BeforeValidator(_parsed)]
Choices = Annotated[list[str] | None, Field(min_length=1)]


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
    grammar: GrammarSource | None = None


class FormatFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema = None
    guided_regex: str | None = None
    guided_choice: Choices = None
    guided_grammar: GrammarSource | None = None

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
