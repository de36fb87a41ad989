"""Finds a checkpoint's chat templates."""

from typing import Any

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.tokenizing.tokenizer import Tokenizer

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def _by_name(stated: Any, where: str) -> dict[str, str]:
    if isinstance(stated, list) and all(isinstance(item, dict) for item in stated):
        stated = {item.get("name"): item.get("template") for item in stated}
    named = stated if isinstance(stated, dict) else {"default": stated} if stated else {}
    if not all(isinstance(name, str) and isinstance(source, str) for name, source in named.items()):
        raise LoadError(f"The chat_template of {where} must be a string, or a list of names and templates.")
    return named


def template_sources(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, str]:
    """The checkpoint's templates by name. As in transformers, a processor's outrank its tokenizer's."""

    def stated_in(name: str) -> dict[str, str]:
        return _by_name(checkpoint.read_json(name).get("chat_template"), name)

    # transformers has put chat_template.jinja and additional_chat_templates/ in place of tokenizer_config.json's.
    own = _by_name(tokenizer.pretrained.chat_template, "the tokenizer")
    processors = stated_in("processor_config.json") or stated_in("chat_template.json")
    has_processor = any((checkpoint.folder / name).is_file() for name in _PROCESSOR_FILES)
    sources = own | processors if has_processor else processors | own
    if sources and "default" not in sources:
        sources = stated_in("tokenizer_config.json") | sources
    if len(sources) > 1 and "default" not in sources:
        raise LoadError(
            f"It has the chat templates {', '.join(sorted(sources))}, but no default. "
            "Save the one to use as chat_template.jinja."
        )
    return sources
