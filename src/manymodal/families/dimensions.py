"""Sizes that every family's config gives, each under names of its own."""

from typing import Any

from manymodal.backends.cache import CacheSpec
from manymodal.core.errors import LoadError

_CONTEXT_IF_UNSTATED = 4096
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")


def _stated(config: Any, *keys: str) -> int:
    """The first of them that is there, or 0."""
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value > 0), 0)


def context_length(config: Any, wanted: int | None) -> int:
    limit = _stated(config, "max_position_embeddings", "max_seq_len", "seq_length", "context_length")
    if wanted and limit and wanted > limit:
        raise LoadError(f"--max-model-len {wanted} is more than the {limit} positions that the model has.")
    return wanted or limit or _CONTEXT_IF_UNSTATED


def _estimated_cache_spec(config: Any, index: int) -> CacheSpec:
    if any(kind in _RECURRENT_LAYERS for kind in (getattr(config, "layer_types", None) or ())[index : index + 1]):
        return CacheSpec()
    if getattr(config, "is_heterogeneous", False):  # it then refuses to give one size for all its layers
        config = config.per_layer_config[index]
    if (rank := _stated(config, "kv_lora_rank")) and getattr(config, "use_mla", True):
        return CacheSpec(1, rank + _stated(config, "qk_rope_head_dim"), latent=True)
    heads = _stated(config, "num_attention_heads")
    size = _stated(config, "kv_channels", "head_dim") or _stated(config, "hidden_size") // max(heads, 1)
    return CacheSpec(_stated(config, "multi_query_group_num", "num_key_value_heads") or heads, size)


def estimated_cache_specs(config: Any) -> list[CacheSpec]:
    """For an engine that keeps the cache itself. Windows are left out, since it may keep more than they see."""
    return [_estimated_cache_spec(config, index) for index in range(_stated(config, "num_hidden_layers", "num_layers"))]
