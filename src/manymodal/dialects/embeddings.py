"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, StrictInt

from manymodal.core import limits
from manymodal.core.embedding import Embedded, EmbeddingRequest
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.dialects.body import Body, is_token_ids
from manymodal.dialects.generation import TruncationFields
from manymodal.dialects.reply import Frame, Json, ReplyTo

_SHAPES = "input must be a string, a list of strings, a list of token ids, or a list of such lists."
# Other servers' fields, at the values that change nothing.
_ONLY_AS = {"instruction": "", "prompt_name": "", "embd_normalize": 2}


class EmbeddingsBody(TruncationFields, Body):
    model_config = ConfigDict(extra="allow")

    input: Any = Field(json_schema_extra={"type": ["string", "array"]})
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1)
    add_special_tokens: bool = True
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for it
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"

    def translate(self) -> EmbeddingRequest:
        for name, usual in _ONLY_AS.items():
            if getattr(self, name, usual) != usual:
                raise Unsupported(f"'{name}' is not supported: inputs are embedded by the model's own recipe.", name)
        if self.input in ("", []):
            raise InvalidRequest("input is empty.", "input")
        inputs = [self.input] if isinstance(self.input, str) or is_token_ids(self.input) else self.input
        if not isinstance(inputs, list):
            raise InvalidRequest(_SHAPES, "input")
        if len(inputs) > limits.EMBEDDING_INPUTS:
            raise InvalidRequest(f"There are {len(inputs)} inputs; the limit is {limits.EMBEDDING_INPUTS}.", "input")
        if not (all(isinstance(item, str) for item in inputs) or all(map(is_token_ids, inputs))):
            raise InvalidRequest(_SHAPES, "input")
        if not all(inputs):
            raise InvalidRequest(f"input[{list(map(len, inputs)).index(0)}] is empty.", "input")
        return EmbeddingRequest(
            inputs,
            self.dimensions,
            self.asked_truncation("right"),
            self.add_special_tokens,
            self.normalize if self.use_activation is None else self.use_activation,
            as_decimals=self.encoding_format == "float",
        )


class EmbeddingsReply(ReplyTo[Embedded]):
    def __init__(self, body: EmbeddingsBody, model: str) -> None:
        self._is_packed = body.encoding_format == "base64"
        self._dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness) if self._is_packed else np.dtype("f4")
        self._model = model
        self._result: Embedded | None = None

    def frames(self, choice: int, event: Embedded) -> list[Frame]:
        self._result = event
        return []

    def whole(self) -> Json:
        assert self._result
        tokens, rows = self._result.usage.prompt_tokens, self._result.vectors.astype(self._dtype, copy=False)
        vectors = (base64.b64encode(row.tobytes()).decode() if self._is_packed else row.tolist() for row in rows)
        return {
            "object": "list",
            "model": self._model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            # One at a time, since a list of floats takes eight times the memory of its row.
            "data": ({"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)),
        }
