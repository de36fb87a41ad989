"""Reads the chat template that an operator gives: a file, or the template itself."""

import codecs
import json
import os
from pathlib import Path

from manymodal.core.errors import LoadError
from manymodal.core.model_name import expanded
from manymodal.prompting.template_sources import by_name

_LARGEST_FILE = 16 << 20  # a tokenizer_config.json may list many tokens


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def template_file(given: str) -> Path | None:
    return path if os.path.isfile(path := expanded(given)) else None  # noqa: PTH113  Path's raises on a long text


def read_given_templates(given: str) -> dict[str, str]:
    """By name, since a JSON file may hold several."""
    if not (path := template_file(given)):
        if not _is_jinja(given):
            raise LoadError(f"The chat template {given} is not a file, and is not Jinja either. Check the path.")
        return {"default": given}
    text = _text_of(path)
    try:
        stated = json.loads(text)
    except ValueError:
        stated = text
    sources = by_name(stated.get("chat_template") if isinstance(stated, dict) else stated, str(path))
    if not _is_jinja(sources.get("default", "")):
        raise LoadError(f"{path} holds no chat template: neither Jinja, nor JSON with a default chat_template.")
    return sources


def _text_of(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise LoadError(f"{path} is too large to be a chat template.")
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise LoadError(f"The chat template {path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"The chat template {path} is not UTF-8 text. Save it as UTF-8.") from error
