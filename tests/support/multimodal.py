"""Miniatures of multimodal architectures that have no family of their own, and transformers' answers from them."""

import base64
import io
import json
from dataclasses import dataclass, field

import numpy as np
import soundfile
import torch
import transformers as tf
from PIL import Image

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.request import AudioPart, Chat, ImagePart, Message
from manymodal.families.multimodal.loading import load_processor
from tests.support import miniatures, tokenizers
from tests.support.oracle import Oracle
from tests.support.pictures import data_url

RATE = 16_000
IMAGE, OPEN, CLOSE, SOUND = "<image>", "<open>", "<close>", "<sound>"
_SPECIALS = [OPEN, CLOSE, SOUND, "[IMG_BREAK]", "[IMG_END]", "<|video|>"]
_ID = {spelling: tokenizers.byte_level(specials=_SPECIALS).convert_tokens_to_ids(spelling) for spelling in _SPECIALS}
_ID[IMAGE] = tokenizers.SPECIALS.index(IMAGE)

_TEXT = miniatures._DECODER | {"max_position_embeddings": 1024, "pad_token_id": 0}
_WINDOWED = _TEXT | {"head_dim": 16, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_TOWER = miniatures._TOWER | {"num_hidden_layers": 3}
_SIGLIP = _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
_SQUARE = {"height": 48, "width": 48}
_GRIDS = {"image_grid_pinpoints": [[48, 96], [96, 48]]}
_FRAMED = {"image_token": IMAGE, "boi_token": OPEN, "eoi_token": CLOSE}


@dataclass(frozen=True)
class Kind:
    config: dict
    preprocessor: dict
    processor: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)
    slot: str = IMAGE


def _config(text_type, vision, **others):
    return {"text_config": _TEXT | {"model_type": text_type}, "vision_config": vision, "image_token_index": 3} | others


KINDS = {
    "llava": Kind(
        _config("llama", _TOWER | {"model_type": "clip_vision_model"}, vision_feature_layer=[-2, 1]),
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 48}, "crop_size": _SQUARE},
        {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "llava_onevision": Kind(
        _config("qwen2", _SIGLIP, **_GRIDS),
        {"image_processor_type": "LlavaOnevisionImageProcessor", "size": _SQUARE, **_GRIDS},
        {"num_image_tokens": 36, "vision_feature_select_strategy": "full"},
    ),
    "mistral3": Kind(
        _config("mistral", _TOWER | {"model_type": "pixtral", "image_size": 64, "hidden_size": 48}),
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}, "patch_size": 8},
        {"patch_size": 8, "spatial_merge_size": 2, "image_token": IMAGE},
    ),
    "gemma3": Kind(
        _config("gemma3_text", _SIGLIP, text_config=_WINDOWED, mm_tokens_per_image=36),
        {"image_processor_type": "Gemma3ImageProcessor", "size": _SQUARE},
        {"image_seq_length": 36},
        _FRAMED,
        OPEN,
    ),
    "gemma4": Kind(
        {
            "text_config": _WINDOWED
            | {"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2}
            | {"global_head_dim": 32, "use_bidirectional_attention": "vision"}
            | {"vocab_size_per_layer_input": miniatures.VOCABULARY, "hidden_size_per_layer_input": 8},
            "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 630},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2},
            "image_token_id": _ID[IMAGE],
            "audio_token_id": _ID[SOUND],
        },
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "feature_extractor_type": "Gemma4AudioFeatureExtractor",
            "max_soft_tokens": 70,
            "patch_size": 8,
        },
        named_tokens=_FRAMED | {"audio_token": SOUND, "boa_token": OPEN, "eoa_token": CLOSE},
    ),
    "paligemma": Kind(
        _config("gemma", _SIGLIP, projection_dim=_TEXT["hidden_size"]),
        {"image_processor_type": "SiglipImageProcessor", "size": _SQUARE, "image_seq_length": 36},
    ),
    "audioflamingo3": Kind(
        {
            "text_config": _TEXT | {"model_type": "qwen2"},
            "audio_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
            | {"num_attention_heads": 2, "num_mel_bins": 16, "max_source_positions": 100},
            "audio_token_id": _ID[SOUND],
        },
        {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 16, "chunk_length": 2},
        {"max_audio_len": 6},
    ),
    "mllama": Kind(
        {
            "text_config": _TEXT | {"vocab_size": _ID[SOUND], "cross_attention_layers": [1], "bos_token_id": 0},
            "vision_config": _TOWER
            | {"attention_heads": 2, "num_global_layers": 1}
            | {"intermediate_layers_indices": [0], "vision_output_dim": 80},
            "image_token_index": _ID[SOUND],
        },
        {"image_processor_type": "MllamaImageProcessor", "size": _SQUARE},
        named_tokens={"image_token": SOUND},  # the first id past its vocabulary, as published
        slot=SOUND,
    ),
    "llama4": Kind({}, {"image_processor_type": "Llama4ImageProcessor"}),
}


def _auto_class(model_type):
    return tf.AutoModelForSeq2SeqLM if model_type == "audioflamingo3" else tf.AutoModelForImageTextToText


def write_processor(model_type, folder):
    kind = KINDS[model_type]
    slots = f"{{'image': '{kind.slot}', 'audio': '{SOUND}'}}.get(part.type) or part.text"
    template = tokenizers.WITH_IMAGES.replace("'<image>' if part.type == 'image' else part.text", slots)
    tokenizers.byte_level(template, _SPECIALS).save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    files = {
        "tokenizer_config": settings | {"pad_token": "<|endoftext|>", "extra_special_tokens": kind.named_tokens},
        "preprocessor_config": kind.preprocessor,
        "processor_config": kind.processor,
        "config": kind.config | {"model_type": model_type},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def make(model_type, folder):
    config = tf.AutoConfig.from_pretrained(write_processor(model_type, folder))
    return miniatures._save_random(_auto_class(model_type), config, folder)


def voxtral(folder):
    """As published, with a tekken.json and no chat template."""
    named = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 11: "<pad>", 17: "[SYSTEM_PROMPT]"}
    named |= {18: "[/SYSTEM_PROMPT]", 24: "[AUDIO]", 25: "[BEGIN_AUDIO]"}
    specials = [{"rank": i, "token_str": named.get(i, f"<SPECIAL_{i}>"), "is_control": True} for i in range(100)]
    vocabulary = [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None} for i in range(256)
    ]
    sizes = {"default_vocab_size": 356, "default_num_special_tokens": 100, "num_vocab_tokens": 256}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", **sizes},
        "vocab": vocabulary,
        "special_tokens": specials,
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tf.WhisperFeatureExtractor(feature_size=16).save_pretrained(folder)
    tower = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = _TEXT | {"max_position_embeddings": 2048, "head_dim": 12}
    config = tf.VoxtralConfig(audio_config=tower | {"num_mel_bins": 16}, text_config=text, audio_token_id=24)
    return miniatures._save_random(tf.AutoModelForMultimodalLM, config, folder)


def noise(seconds):
    count = round(seconds * RATE)
    return np.random.default_rng(count).uniform(-0.3, 0.3, count).astype(np.float32)


def clip_url(samples):
    soundfile.write(file := io.BytesIO(), samples, RATE, "FLOAT", format="WAV")
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def _kind_of(part):
    return "text" if isinstance(part, str) else "image" if isinstance(part, Image.Image) else "audio"


def chat_of(turns):
    """Each turn is a list of strings, pictures and clips. The user has the first."""
    ours = {
        "text": str,
        "image": lambda image: ImagePart(data_url(image), "image"),
        "audio": lambda samples: AudioPart(clip_url(samples), "audio"),
    }
    parts = (tuple(ours[_kind_of(part)](part) for part in turn) for turn in turns)
    return Chat(tuple(Message(("user", "assistant")[index % 2], own) for index, own in enumerate(parts)))


class WholePromptOracle(Oracle):
    """transformers' processor and model, each given all of a conversation at once."""

    def __init__(self, folder):
        checkpoint = Checkpoint(folder)
        self.processor = load_processor(checkpoint)  # its Auto class would need torchvision
        self.model = _auto_class(checkpoint.model_type).from_pretrained(folder, dtype=torch.float32)
        self.model.generation_config = tf.GenerationConfig()

    def inputs(self, turns):
        messages = [
            {"role": ("user", "assistant")[index % 2], "content": [{"type": _kind_of(x), _kind_of(x): x} for x in turn]}
            for index, turn in enumerate(turns)
        ]
        return self.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
