"""Finds a checkpoint's chat templates."""

from typing import TYPE_CHECKING, Any

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError

if TYPE_CHECKING:
    from manymodal.tokenizing.tokenizer import Tokenizer

TEMPLATE_FILE = "chat_template.jinja"
NAMED_TEMPLATES = "additional_chat_templates"
OLD_TEMPLATE_FILE = "chat_template.json"
PROCESSOR_FILE = "processor_config.json"


def by_name(stated: Any, where: str) -> dict[str, str]:
    if isinstance(stated, list) and all(isinstance(item, dict) for item in stated):
        stated = {item.get("name"): item.get("template") for item in stated}
    named = stated if isinstance(stated, dict) else {"default": stated} if stated else {}
    if not all(isinstance(name, str) and isinstance(source, str) for name, source in named.items()):
        raise LoadError(f"The chat_template of {where} must be a string, or a list of names and templates.")
    return named


def _stated_in(checkpoint: Checkpoint, name: str) -> dict[str, str]:
    return by_name(checkpoint.read_json(name).get("chat_template"), name)


def tokenizer_templates(checkpoint: Checkpoint, tokenizer: "Tokenizer | None" = None) -> dict[str, str]:
    """Files of their own outrank those within tokenizer_config.json or a GGUF file."""
    named = {path.stem: path for path in checkpoint.folder.glob(f"{NAMED_TEMPLATES}/*.jinja")}
    files = {"default": checkpoint.folder / TEMPLATE_FILE} | named
    sources = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items() if path.is_file()}
    if sources or not tokenizer:
        return sources or _stated_in(checkpoint, "tokenizer_config.json")
    return by_name(tokenizer.pretrained.chat_template, "the tokenizer")


def template_sources(checkpoint: Checkpoint, tokenizer: "Tokenizer | None" = None) -> dict[str, str]:
    """The checkpoint's templates by name. As in transformers, a processor's outrank its tokenizer's."""
    own = tokenizer_templates(checkpoint, tokenizer)
    processors = _stated_in(checkpoint, PROCESSOR_FILE) or _stated_in(checkpoint, OLD_TEMPLATE_FILE)
    has_processor = any((checkpoint.folder / name).is_file() for name in (PROCESSOR_FILE, "preprocessor_config.json"))
    sources = own | processors if has_processor else processors | own
    if sources and "default" not in sources:
        sources = _stated_in(checkpoint, "tokenizer_config.json") | sources
    if len(sources) > 1 and "default" not in sources:
        raise LoadError(
            f"It has the chat templates {', '.join(sorted(sources))}, but no default. "
            "Save the one to use as chat_template.jinja."
        )
    return sources
