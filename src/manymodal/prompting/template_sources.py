"""Finds a checkpoint's chat templates."""

from manymodal.core.checkpoint import Checkpoint
from manymodal.tokenizing.tokenizer import Tokenizer


def template_sources(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, str]:
    """The checkpoint's templates by name. A processor's template outranks its tokenizer's."""
    source = tokenizer.pretrained.chat_template
    if not (checkpoint.folder / "chat_template.jinja").is_file():
        source = checkpoint.read_json("chat_template.json").get("chat_template", source)
    return {"default": source} if isinstance(source, str) else dict(source or {})
