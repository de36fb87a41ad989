"""What a checkpoint's config says about the media that it takes."""

from typing import Any

from transformers.models.auto import modeling_auto

from manymodal.core.checkpoint import Checkpoint

_SEES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_MAY_HEAR = {
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def auto_class_for(checkpoint: Checkpoint) -> str | None:
    """None unless it is an image-text model, or a text decoder with an audio tower before it."""
    if checkpoint.model_type in _SEES:
        return "AutoModelForImageTextToText"
    if "text_config" not in checkpoint.config:
        return None
    return next((name for name, types in _MAY_HEAR.items() if checkpoint.model_type in types), None)


def media_kinds(config: Any) -> tuple[str, ...]:
    if config.model_type not in _SEES:
        return ("audio",)
    return ("image", "audio") if getattr(config, "audio_config", None) else ("image",)
