"""Applies `hf_overrides` to what config.json states."""

import json
import math
from collections.abc import Mapping
from typing import Any

from manymodal.core.errors import LoadError

_TEXT = "text_config"
_ROPE, _OLD_ROPE, _THETA = "rope_parameters", "rope_scaling", "rope_theta"
_NOT_OF_SCALING = (_THETA, "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_OF_THE_WHOLE_MODEL = ("model_type", "architectures")
_POSITIONS, _TRAINED_POSITIONS = "max_position_embeddings", "original_max_position_embeddings"


def overridden(stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, a sub-config is updated key by key, and any other value is replaced whole.

    A decoder's key reaches the decoder, whether the checkpoint nests it under text_config or not.
    """
    _check_thetas(overrides)
    overrides = dict(overrides)
    if not isinstance(text := overrides.pop(_TEXT, {}), dict):
        raise LoadError(f"{_TEXT} in hf_overrides must be a JSON object.")
    if not isinstance(stated_text := stated.get(_TEXT), dict):
        return _updated(stated, overrides | text, deeply=False)
    decoder_keys = {*stated_text, _ROPE, _OLD_ROPE, _THETA, _POSITIONS} - {*_OF_THE_WHOLE_MODEL}
    handed_down = {key: value for key, value in overrides.items() if key in decoder_keys}
    own = {key: value for key, value in overrides.items() if key in stated or key not in decoder_keys}
    stated_text = _updated(_updated(stated_text, handed_down, deeply=False), text)
    return _updated(stated, own, deeply=False) | {_TEXT: stated_text}


def _check_thetas(overrides: Mapping[str, Any]) -> None:
    """Transformers does not check them, and a base frequency of 0 or less would load and then give NaN."""
    for key, value in overrides.items():
        if key == _THETA and not (type(value) in (int, float) and 0 < value < math.inf):
            raise LoadError(f"{_THETA} in hf_overrides must be a number above 0, not {json.dumps(value, default=str)}.")
        if isinstance(value, dict):
            _check_thetas(value)


def _updated(stated: Mapping[str, Any], overrides: Mapping[str, Any], *, deeply: bool = True) -> dict[str, Any]:
    config = dict(stated)
    for key, value in overrides.items():
        is_nested = deeply or (key.endswith("_config") and key != "quantization_config")
        merges = is_nested and isinstance(value, dict) and isinstance(stated.get(key), dict)
        merge = _updated if key.endswith("_config") else _merged
        config[key] = merge(stated[key], value) if merges else value
    if config.get("quantization_config", True) is None:
        del config["quantization_config"]
    if overrides.keys() & {_ROPE, _OLD_ROPE, _THETA}:
        _settle_rope(config, stated, overrides)
    return config


def _merged(stated: Any, value: Any) -> Any:
    if not (isinstance(stated, dict) and isinstance(value, dict)):
        return value
    return stated | {key: _merged(stated.get(key), inner) for key, inner in value.items()}


def _settle_rope(config: dict[str, Any], stated: Mapping[str, Any], overrides: Mapping[str, Any]) -> None:
    """RoPE has an old spelling and a new one. Side by side, they would lose the override or the base frequency."""
    before = stated.get(_OLD_ROPE) or stated.get(_ROPE) or {}
    given = next((key for key in (_ROPE, _OLD_ROPE) if key in overrides), None)
    if not isinstance(rope := (config[given] or {}) if given else before, dict):
        raise LoadError(f"{given} in hf_overrides must be a JSON object.")
    if _is_by_layer_type(before) or _is_by_layer_type(rope):
        if given != _ROPE or _THETA in overrides or not all(isinstance(value, dict) for value in rope.values()):
            raise LoadError(f"Its RoPE differs by layer type, so hf_overrides must give {_ROPE} by layer type too.")
        config.pop(_OLD_ROPE, None)
        config[_ROPE] = before | rope if _is_by_layer_type(before) else rope
        return
    rope = {key: before[key] for key in _NOT_OF_SCALING if key in before} | rope
    if "type" in (asked := overrides.get(given or "") or {}):  # the old key, which a stated rope_type would outrank
        rope["rope_type"] = asked.get("rope_type", asked["type"])
    if _THETA in overrides:
        rope[_THETA] = overrides[_THETA]
    kind, factor = rope.get("rope_type", rope.get("type")), rope.get("factor")
    if given and kind == "yarn" and isinstance(factor, int | float) and _POSITIONS in stated:
        trained = rope.setdefault(_TRAINED_POSITIONS, before.get(_TRAINED_POSITIONS, stated[_POSITIONS]))
        config[_POSITIONS] = overrides.get(_POSITIONS, int(trained * factor))
    config.pop(_ROPE, None)
    config.pop(_OLD_ROPE, None)
    if _ROPE in stated:
        config[_ROPE] = rope
    else:
        config |= {_THETA: rope.pop(_THETA)} if _THETA in rope else {}
        config[_OLD_ROPE] = rope or None


def _is_by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in rope.values())
