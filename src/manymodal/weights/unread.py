"""Judges the tensors that a load did not read. One inside the model means that it would answer wrongly."""

import logging
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from manymodal.core.errors import LoadError

log = logging.getLogger(__name__)

_HARMLESS = (
    r"inv_freq$|\.(cos|sin)_cached$|\.rope\.freqs$|\.position_ids$",  # worked out from the config
    r"(^|\.)(attn|attention)\.(bias|masked_bias|causal_mask)$",  # masks, in older GPTs
    r"(^|\.)(lm_head|proj_out)\.weight$",  # unread only if it is tied
    r"(^|\.)(v_head|value_head|score)\.",
    r"(^|\.)(mtp|mtp_layers?|mtp_block)\.",
    r"\.([qkv]|kv|prob)_scale$",  # for an FP8 cache
)
# Multi-token prediction is also stored as further layers, which these tensors tell from the decoder's own.
_IN_AN_MTP_LAYER = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm|shared_head)\.")
_HEAD = "lm_head"


def _module(name: str) -> str:
    return name.partition(".")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_unread(folder: Path, unread: Collection[str], read: Iterable[str], unused: Iterable[str] = ()) -> None:
    """`unused` are patterns for what this architecture is known to store and never use."""
    mtp_layers = tuple(found[1] for name in unread if (found := _IN_AN_MTP_LAYER.match(name)))
    harmless = re.compile("|".join(f"(?:{pattern})" for pattern in (*_HARMLESS, *unused)))
    modules = {_HEAD, *map(_module, read)}
    inside = [name for name in unread if _module(name) in modules and not name.startswith(mtp_layers)]
    if faults := sorted(name for name in inside if not harmless.search(name)):
        raise LoadError(
            f"The weights in {folder} hold {_listed(faults)}, which the model in config.json has no place for. "
            "It would answer wrongly without that, so check the config's model_type and sizes."
        )
    if unread:
        log.info("The model in %s does not use %s.", folder, _listed(sorted(unread)))
