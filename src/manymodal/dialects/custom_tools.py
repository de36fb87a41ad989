"""OpenAI's custom tools, whose input is free text. A model is shown each as a function of one string."""

import json
from typing import Any

from pydantic_core import from_json

from manymodal.dialects.history import whole_characters
from manymodal.dialects.reply import Json


def _grammar(tool: Json) -> tuple[Any, Any]:
    """Its syntax and its definition, which chat nests one level deeper than Responses does."""
    layout = tool.get("format") if tool["type"] == "custom" else None
    grammar = layout.get("grammar", layout) if isinstance(layout, dict) else None
    return (grammar.get("syntax"), grammar.get("definition")) if isinstance(grammar, dict) else (None, None)


def has_unenforced_grammar(tool: Json) -> bool:
    syntax, definition = _grammar(tool)
    return bool(definition) and syntax != "regex"


def custom_as_function(tool: Json) -> Json:
    syntax, definition = _grammar(tool)
    description, text = str(tool.get("description") or ""), {"type": "string"}
    if has_unenforced_grammar(tool):
        description += f"\nThe input must follow this {syntax} grammar:\n{definition}"
    elif definition:
        text["pattern"] = f"^(?:{definition})$"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"name": tool["name"], "description": description.strip(), "parameters": schema, "strict": "pattern" in text}


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def as_input(arguments: str) -> str:
    """A call that was cut off gives what it has. Arguments of another form are themselves the input."""
    try:
        parsed = from_json(whole_characters(arguments), allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments
