"""Chooses a family from a checkpoint's files, never from a model's name."""

from importlib.metadata import entry_points

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.base import AnyFamily
from manymodal.families.chat import Family
from manymodal.families.cogagent.family import CogAgentFamily
from manymodal.families.deepseek_v2.family import DeepseekV2Family
from manymodal.families.deepseek_v2.v3 import DeepseekV3Family
from manymodal.families.deepseek_vl2.family import DeepseekVl2Family
from manymodal.families.embedding.family import EmbeddingFamily
from manymodal.families.embedding.recipe import has_pooling
from manymodal.families.gemma3 import Gemma3Family
from manymodal.families.llama import LlamaFamily, Qwen2Family
from manymodal.families.multimodal.kinds import auto_class_for
from manymodal.families.qwen1.family import Qwen1Family
from manymodal.families.qwen2_5_vl.family import Qwen25VlFamily
from manymodal.families.qwen2_audio.family import Qwen2AudioFamily
from manymodal.families.qwen2_vl.family import Qwen2VlFamily
from manymodal.families.qwen3_next.family import Qwen3NextFamily, Qwen35Family
from manymodal.families.qwen3_vl.family import Qwen3VlFamily
from manymodal.families.rerank.family import RerankFamily
from manymodal.families.rerank.recipe import scorer_of
from manymodal.families.smollm3 import SmolLm3Family
from manymodal.families.smolvlm.family import SmolVlmFamily
from manymodal.families.whisper.family import WhisperFamily

FAMILIES: dict[str, type[Family]] = {
    "llama": LlamaFamily,
    "mistral": LlamaFamily,
    "smollm3": SmolLm3Family,
    "gemma3_text": Gemma3Family,
    "qwen2": Qwen2Family,
    "qwen2_moe": Qwen2Family,
    "qwen3": LlamaFamily,
    "qwen3_moe": LlamaFamily,
    "qwen": Qwen1Family,
    "qwen2_vl": Qwen2VlFamily,
    "qwen2_5_vl": Qwen25VlFamily,
    "qwen3_vl": Qwen3VlFamily,
    "qwen3_vl_moe": Qwen3VlFamily,
    "qwen3_next": Qwen3NextFamily,
    "qwen3_5_text": Qwen3NextFamily,
    "qwen3_5_moe_text": Qwen3NextFamily,
    "qwen3_5": Qwen35Family,
    "qwen3_5_moe": Qwen35Family,
    "qwen2_audio": Qwen2AudioFamily,
    "deepseek_v2": DeepseekV2Family,
    "deepseek_v3": DeepseekV3Family,
    "glm4_moe_lite": DeepseekV3Family,
    "deepseek_vl_v2": DeepseekVl2Family,
    "chatglm": CogAgentFamily,
    "idefics3": SmolVlmFamily,
    "smolvlm": SmolVlmFamily,
}

# Many encoders have a causal class too, which would load their weights and write nonsense.
_OTHER_TASKS = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForPreTraining")
_WHISPER = "WhisperForConditionalGeneration"


def family_for(checkpoint: Checkpoint) -> type[AnyFamily]:
    # The config of either may be a chat model's.
    if scorer_of(checkpoint):
        return RerankFamily
    if has_pooling(checkpoint):
        return EmbeddingFamily
    config, model_type = checkpoint.config, checkpoint.model_type
    # Only the one that is needed is imported, so a broken plugin spoils no other model.
    for plugin in entry_points(group="manymodal.families", name=model_type):
        family = plugin.load()
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise LoadError(f"The plugin {plugin.value} is not a subclass of manymodal.plugin.Family.")
        return family
    if model_type == "whisper" and _WHISPER in (config.get("architectures") or [_WHISPER]):
        return WhisperFamily
    architecture = (config.get("architectures") or [model_type])[0]
    is_bare_encoder = model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and architecture == MODEL_MAPPING_NAMES.get(
        model_type
    )
    if config.get("is_encoder_decoder") or architecture.endswith(_OTHER_TASKS) or is_bare_encoder:
        raise LoadError(
            f"{architecture} is not a causal language model or an image-text model. Nor is it Whisper, "
            "a reranker with one label, or an embedding model with a modules.json that states its pooling."
        )
    has_processor = any((checkpoint.folder / f"{name}_config.json").is_file() for name in ("preprocessor", "processor"))
    if FAMILIES.get(model_type) is Qwen35Family and (not has_processor or config.get("language_model_only")):
        return Qwen3NextFamily  # a fine-tune for text, which has kept the whole model's config
    if auto_class_for(checkpoint) and not has_processor and model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise LoadError(
            f"It has no preprocessor_config.json or processor_config.json, which a {model_type} model needs to prepare "
            "its media. Copy them from the model that it was made from, or choose an edition in transformers' format."
        )
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    if auto_class_for(checkpoint) and has_processor:
        return _multimodal_family(model_type)
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return Family
    raise LoadError(
        f"No family serves the model type '{model_type}', and transformers has no causal or image-text class for it."
        + (" Code that comes with a checkpoint is never run." if "auto_map" in config else "")
    )


def _multimodal_family(model_type: str) -> type[Family]:
    # These import transformers' modelling code, which would add a second and 150 MB to every other model's start.
    from manymodal.families.multimodal.family import MultimodalFamily
    from manymodal.families.multimodal.voxtral import VoxtralFamily

    return VoxtralFamily if model_type == "voxtral" else MultimodalFamily
