"""Matches an adapter's modules with a checkpoint's tensors, whichever version of transformers named each."""

import re
from collections.abc import Sequence

from manymodal.core.errors import LoadError

HEAD = "lm_head"

# A module's name has the classes that wrap it in front. Those differ by layout, and a checkpoint may leave them out.
_WRAPPERS = re.compile(
    r"((model|language_model|text_model|language|llm|thinker|transformer|gpt_neox|backbone|bert|roberta)\.)*"
)
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings)")
_RENAMED = {"embed_out": HEAD, "proj_out": HEAD, "block_sparse_moe": "mlp"}


def common_name(name: str) -> str:
    """The same for every layout's name of one module or tensor."""
    name = _WRAPPERS.sub("", name, count=1).replace("vision_tower.vision_model.", "vision_tower.")
    return ".".join(_RENAMED.get(part, part) for part in name.split("."))


def misfit(module: str, shape: Sequence[int], base_shape: Sequence[int] | None) -> LoadError:
    if base_shape is None:
        return LoadError(f"It changes {module}, and the model has no such layer. It may be for another base.")
    return LoadError(
        f"It is for a {module} of shape {list(shape)}, but the model's has {list(base_shape)}. "
        "It was trained on another base, or on one that was resized."
    )


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.fullmatch(module))
