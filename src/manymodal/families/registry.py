"""Chooses a family from config.json, never from a model's name."""

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.base import Family
from manymodal.families.image_text import ImageTextFamily
from manymodal.families.llama import LlamaFamily
from manymodal.families.smolvlm import SmolVlmFamily

FAMILIES: dict[str, type[Family]] = {
    "llama": LlamaFamily,
    "mistral": LlamaFamily,
    "qwen2": LlamaFamily,
    "qwen3": LlamaFamily,
    "idefics3": SmolVlmFamily,
    "smolvlm": SmolVlmFamily,
}

# Many encoders have a causal class too, which would load their weights and write nonsense.
_OTHER_JOBS = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForPreTraining")


def family_for(checkpoint: Checkpoint) -> type[Family]:
    config, model_type = checkpoint.config, checkpoint.model_type
    architecture = (config.get("architectures") or [model_type])[0]
    if config.get("is_encoder_decoder") or architecture.endswith(_OTHER_JOBS):
        raise LoadError(f"{architecture} is not a causal language model or an image-text model.")
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    has_processor = any((checkpoint.folder / f"{name}_config.json").is_file() for name in ("preprocessor", "processor"))
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and has_processor:
        return ImageTextFamily
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return Family
    raise LoadError(
        f"No family serves the model type '{model_type}', and transformers has no causal or image-text class for it."
        + (" Code that comes with a checkpoint is never run." if "auto_map" in config else "")
    )
