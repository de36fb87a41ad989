"""Which of a checkpoint's files give way to an adapter's, another tokenizer's and another chat template's."""

import re
from collections.abc import Mapping
from pathlib import Path

from manymodal.core.checkpoint import OTHER_TOKENIZER, Checkpoint
from manymodal.core.errors import LoadError
from manymodal.loading.overlay import Overlay
from manymodal.prompting.template_sources import (
    NAMED_TEMPLATES,
    OLD_TEMPLATE_FILE,
    PROCESSOR_FILE,
    TEMPLATE_FILE,
    template_sources,
    tokenizer_templates,
)
from manymodal.weights.lora import CONFIG_FILE

_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.json|vocab\.txt|.*\.(model|tiktoken)")
_OF_A_TOKENIZER = re.compile(
    rf"{_VOCABULARY.pattern}|merges\.txt|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
# As with PEFT's own classes, the model's config.json is always the base's.
_OF_AN_ADAPTER = re.compile(r"(?!adapter_).*_config\.json|modules\.json|config_sentence_transformers\.json")


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in folder.iterdir() if pattern.fullmatch(path.name)]


def add_adapter(overlay: Overlay, folder: Path) -> None:
    overlay.adapter = folder
    overlay.hide([CONFIG_FILE])  # or transformers would apply it a second time
    if folder == overlay.base.folder:
        return
    adapter, templates = Checkpoint(folder), _templates_with(overlay, Checkpoint(folder))
    steps = [folder / step["path"] for step in adapter.modules if step.get("path")]
    for path in (*_named(folder, _OF_AN_ADAPTER), *filter(Path.is_dir, steps)):
        if not _OF_A_TOKENIZER.fullmatch(path.name):
            overlay.link(path.name, path)
    if _named(folder, _VOCABULARY) and not overlay.gguf:
        overlay.hide(path.name for path in _named(overlay.folder, _OF_A_TOKENIZER))
    for path in _named(folder, _OF_A_TOKENIZER):
        overlay.link(path.name, path)
    if _named(folder, _VOCABULARY) and overlay.gguf:
        overlay.link(OTHER_TOKENIZER, folder)
    add_templates(overlay, templates)


def add_tokenizer(overlay: Overlay, other: Checkpoint) -> None:
    if other.gguf or not _named(other.folder, _VOCABULARY):
        raise LoadError("It has no vocabulary file, such as tokenizer.json.")
    templates = _templates_with(overlay, other)
    overlay.hide(path.name for path in _named(overlay.folder, _OF_A_TOKENIZER))
    for path in _named(other.folder, _OF_A_TOKENIZER):
        overlay.link(path.name, path)
    overlay.link(OTHER_TOKENIZER, other.folder)
    add_templates(overlay, templates)


def _templates_with(overlay: Overlay, other: Checkpoint) -> Mapping[str, str]:
    """The other's, unless it has none, or only a copy of the tokenizer's, which the model's processor outranks."""
    theirs = template_sources(other)
    return template_sources(overlay) if not theirs or theirs == tokenizer_templates(overlay) else theirs


def add_templates(overlay: Overlay, sources: Mapping[str, str]) -> None:
    """In place of all that it has, in a form that tokenizers and processors both read."""
    if not sources:
        return
    overlay.hide([NAMED_TEMPLATES, OLD_TEMPLATE_FILE])
    if (processor := overlay.read_json(PROCESSOR_FILE)).pop("chat_template", None):
        overlay.write(PROCESSOR_FILE, processor)
    overlay.write(TEMPLATE_FILE, sources.get("default") or next(iter(sources.values())))
    if "tool_use" in sources:  # the only other that is ever used
        overlay.write(f"{NAMED_TEMPLATES}/tool_use.jinja", sources["tool_use"])
