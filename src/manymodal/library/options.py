"""Reads keyword options, which are the HTTP API's fields and transformers' spellings of them."""

import base64
import difflib
import io
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from PIL import Image
from pydantic import BaseModel

from manymodal.core.errors import InvalidRequest
from manymodal.dialects.generation import GenerationBody
from manymodal.families.chat import Family
from manymodal.loading.source import LoadedModel
from manymodal.serving.pipeline import Choice

B = TypeVar("B", bound=GenerationBody)

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
}
_ONLY_FOR_HTTP = {"model", "stream", "stream_options", "prompt", "messages", "include_reasoning"}
_WITH_BEAMS = {
    "max_tokens",
    "max_completion_tokens",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "add_special_tokens",
    "chat_template_kwargs",
    "ignore_eos",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "return_token_ids",
    "truncate_prompt_tokens",
    "truncation_side",
    "suffix",
}


def _as_json(value: Any) -> Any:
    """Pictures and files become data URLs, tensors lists, and a Pydantic class its schema."""
    if isinstance(value, Image.Image):
        value.save(file := io.BytesIO(), "TIFF" if value.mode in ("CMYK", "F") else "PNG", exif=value.getexif())
        value = file.getvalue()
    if isinstance(value, Path | bytes):
        return "data:;base64," + base64.b64encode(value.read_bytes() if isinstance(value, Path) else value).decode()
    if isinstance(value, type) and issubclass(value, BaseModel):
        return {"type": "json_schema", "schema": value.model_json_schema()}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be part of a request.")


def plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=_as_json))


@dataclass(frozen=True)
class TransformersOptions:
    """Those that can be applied only once the prompt and the defaults are known."""

    max_length: int | None = None
    do_sample: bool | None = None
    num_beams: int = 1
    adapter: str | None = None  # one of those that the model was loaded with

    def apply(self, choice: Choice, model: LoadedModel) -> Choice:
        prompt, sampling = choice
        if self.max_length is not None:
            if (room := self.max_length - len(prompt.token_ids)) < 1:
                reason = f"max_length counts the prompt, which has {len(prompt.token_ids)} tokens. Use max_new_tokens."
                raise InvalidRequest(reason, "max_length")
            sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        if self.do_sample and sampling.temperature == 0:
            stated = cast(Family, model.family).generation_config.get("temperature")
            sampling = replace(sampling, temperature=stated or 1.0)
        if self.num_beams > 1:
            if model.engine.name != "reference":
                raise InvalidRequest("num_beams needs a model that was loaded with engine='reference'.", "num_beams")
            sampling = replace(sampling, num_beams=self.num_beams)
        return prompt, sampling


def check_names(options: Mapping[str, Any], known: Collection[str]) -> None:
    for key in options.keys() - known:
        similar = difflib.get_close_matches(key, known, n=1)
        raise TypeError(f"'{key}' is not an option." + (f" Did you mean '{similar[0]}'?" if similar else ""))


def read_options(kind: type[B], given: Mapping[str, Any], **fields: Any) -> tuple[B, TransformersOptions]:
    options = {_RENAMED.get(key, key): value for key, value in given.items() if value is not None}
    extra = TransformersOptions(**{k: options.pop(k) for k in TransformersOptions.__annotations__ if k in options})
    known = [*kind.model_fields.keys() - _ONLY_FOR_HTTP, *_RENAMED, *TransformersOptions.__annotations__]
    check_names(options, known)
    if "max_tokens" in options:  # as in transformers, the count of new tokens wins
        extra = replace(extra, max_length=None)
    if not isinstance(extra.num_beams, int) or extra.num_beams < 1:
        raise InvalidRequest("num_beams must be a whole number, at least 1.", "num_beams")
    if extra.num_beams > 1:
        for key in options.keys() - _WITH_BEAMS:
            raise InvalidRequest(f"Beam search cannot be combined with {key}.", key)
        if extra.do_sample:
            raise InvalidRequest("Beam search cannot be combined with do_sample.", "do_sample")
    if extra.do_sample is False:
        options["temperature"] = 0
    return kind.parse(json.dumps(options | fields, default=_as_json).encode()), extra
