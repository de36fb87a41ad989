"""transformers' `generate` as a program that stays loaded. POST a batch of messages, and it answers with timings.

python -m bench.generate_server FOLDER DTYPE --host 127.0.0.1 --port 8000
"""

import argparse
import base64
import ctypes
import io
import json
import os
import time
import wave
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image

from bench.prompts import CLIP_RATE, Json


def _picture(part: Json) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def _samples(part: Json) -> Any:
    with wave.open(io.BytesIO(base64.b64decode(part["input_audio"]["data"]))) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 32768


def _load(auto_class: Any, folder: str, dtype: torch.dtype) -> Any:
    """Widened a tensor at a time: loading experts straight into float32 takes over twice their size."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    model = auto_class.from_pretrained(folder, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    with suppress(AttributeError):  # only glibc has this, or needs it
        ctypes.CDLL(None).malloc_trim(0)
    return model


class TextModel:
    auto_class = "AutoModelForCausalLM"

    def __init__(self, folder: str, dtype: str) -> None:
        self.tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")
        self.model = _load(getattr(tf, self.auto_class), folder, getattr(torch, dtype))
        # With no end token, every reply runs to its limit.
        self.model.generation_config = tf.GenerationConfig(pad_token_id=self.tokenizer.pad_token_id)

    def _render(self, messages: list[Json], renderer: Any = None) -> list[str]:
        chats = [[message] for message in messages]
        return (renderer or self.tokenizer).apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    def _text_inputs(self, messages: list[Json]) -> Json:
        return dict(self.tokenizer(self._render(messages), padding=True, return_tensors="pt"))

    def _media_inputs(self, messages: list[Json]) -> Json:
        """Each message is one piece of media and then a text."""
        raise NotImplementedError

    def time(self, messages: list[Json], tokens: int) -> Json:
        stamps = []

        def stamp(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            stamps.append(time.perf_counter() - start)
            return scores

        start = time.perf_counter()
        inputs = (
            self._text_inputs(messages) if isinstance(messages[0]["content"], str) else self._media_inputs(messages)
        )
        with torch.inference_mode():
            self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, logits_processor=[stamp])
        if len(stamps) != tokens:
            raise RuntimeError(f"generate gave {len(stamps)} tokens, not {tokens}")
        prompt_tokens = int(inputs["attention_mask"].sum()) / len(messages)
        return {"first_token_s": stamps[0], "total_s": stamps[-1], "prompt_tokens": prompt_tokens}


def _with_picture_slots(messages: list[Json]) -> list[Json]:
    return [message | {"content": [{"type": "image"}, message["content"][1]]} for message in messages]


class QwenVisionModel(TextModel):
    """Does the work of Qwen's processors, which cannot load without torchvision."""

    auto_class = "AutoModelForImageTextToText"

    def __init__(self, folder: str, dtype: str) -> None:
        super().__init__(folder, dtype)
        self.processor = tf.Qwen2VLImageProcessorPil.from_pretrained(folder)

    def _media_inputs(self, messages: list[Json]) -> Json:
        processor, pad = self.processor, "<|image_pad|>"
        pictures = processor([_picture(message["content"][0]) for message in messages], return_tensors="pt")
        counts = (pictures["image_grid_thw"].prod(1) // processor.merge_size**2).tolist()
        turns = _with_picture_slots(messages)
        texts = [text.replace(pad, pad * count) for text, count in zip(self._render(turns), counts, strict=True)]
        tokens = self.tokenizer(texts, padding=True, return_tensors="pt")
        kinds = (tokens["input_ids"] == self.model.config.image_token_id).long()
        return {**tokens, **pictures, "mm_token_type_ids": kinds}


class GemmaVisionModel(TextModel):
    auto_class = "AutoModelForImageTextToText"

    def __init__(self, folder: str, dtype: str) -> None:
        super().__init__(folder, dtype)
        self.processor = tf.Gemma3Processor(tf.Gemma3ImageProcessorPil.from_pretrained(folder), self.tokenizer)

    def _media_inputs(self, messages: list[Json]) -> Json:
        pictures = [[_picture(message["content"][0])] for message in messages]
        texts = self._render(_with_picture_slots(messages))
        return dict(self.processor(text=texts, images=pictures, padding=True, return_tensors="pt"))


class AudioModel(TextModel):
    auto_class = "Qwen2AudioForConditionalGeneration"

    def __init__(self, folder: str, dtype: str) -> None:
        super().__init__(folder, dtype)
        self.processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor.from_pretrained(folder), self.tokenizer)

    def _media_inputs(self, messages: list[Json]) -> Json:
        clips = [_samples(message["content"][0]) for message in messages]
        slot = {"type": "audio", "audio_url": "clip"}
        texts = self._render([m | {"content": [slot, m["content"][1]]} for m in messages], self.processor)
        return dict(self.processor(text=texts, audio=clips, sampling_rate=CLIP_RATE, padding=True, return_tensors="pt"))


def serve(model: TextModel, host: str, port: int) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._answer({})

        def do_POST(self) -> None:
            self._answer(model.time(**json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def _answer(self, body: Json) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    HTTPServer((host, port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("dtype")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    kinds: dict[str, type[TextModel]] = {"gemma3": GemmaVisionModel, "qwen2_audio": AudioModel}
    kinds |= dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"), QwenVisionModel)
    kind = kinds.get(tf.AutoConfig.from_pretrained(args.folder).model_type, TextModel)
    serve(kind(args.folder, args.dtype), args.host, args.port)
