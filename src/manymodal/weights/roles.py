"""What a matrix is for, told from its name. This is the one rule of what gets quantized, and of where it is placed."""

import re
from typing import Literal

# Quantization takes the layers, and int8 and int4 the head too. Routers are kept exact, since a small error in them
# picks another expert, and so are a delta net's gates, whose errors compound over a sequence. A table is an embedding
# that is only looked up. The others are encoders and their projectors.
Role = Literal["layer", "head", "table", "exact", "other"]

_IN_AN_ENCODER = r".*(?:visual|vision|audio|projector|connector)"
_IN_A_DECODER_LAYER = rf"(?!{_IN_AN_ENCODER}).*?\.(\d+)\."
_KEPT_EXACT = r".*\.(?:gate|router|shared_expert_gate|in_proj_(?:a|b|ba))\b"

# For transformers, which wants a pattern for the modules that it is to leave alone.
NOT_IN_A_LAYER = rf"(?:{_KEPT_EXACT}|(?!{_IN_A_DECODER_LAYER})).*"


def layer_of(name: str) -> int | None:
    """The index of the decoder's layer that holds this tensor, if one does."""
    return int(found[1]) if (found := re.match(_IN_A_DECODER_LAYER, name)) else None


def is_in_encoder(name: str) -> bool:
    return bool(re.match(_IN_AN_ENCODER, name))


def role_of(name: str) -> Role:
    """Heads and embeddings are named in too many ways, so whoever reads one says so."""
    if layer_of(name) is None:
        return "other"
    return "exact" if re.match(_KEPT_EXACT, name) else "layer"
