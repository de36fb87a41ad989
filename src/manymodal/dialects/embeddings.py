"""POST /v1/embeddings."""

import base64
from typing import Any, Literal

from pydantic import Field, StrictInt

from manymodal.core import limits
from manymodal.core.embedding import Embedded, EmbeddingRequest
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.dialects.body import Body, is_token_ids
from manymodal.dialects.reply import Frame, Json, ReplyTo

_SHAPES = "input must be a string, a list of strings, a list of token ids, or a list of such lists."
# vLLM's fields, at the values that change nothing.
_ONLY_AS = {"truncate_prompt_tokens": None, "add_special_tokens": True, "normalize": None, "embed_dtype": "float32"}


class EmbeddingsBody(Body):
    input: Any = Field(json_schema_extra={"type": ["string", "array"]})
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1)

    def translate(self) -> EmbeddingRequest:
        for name, usual in _ONLY_AS.items():
            if getattr(self, name, usual) != usual:
                raise Unsupported(f"'{name}' is not supported: inputs are embedded whole, by the model's recipe.", name)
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
        return EmbeddingRequest(inputs, self.dimensions)


class EmbeddingsReply(ReplyTo[Embedded]):
    def __init__(self, body: EmbeddingsBody, model: str) -> None:
        self._is_packed = body.encoding_format == "base64"
        self._model = model
        self._result: Embedded | None = None

    def frames(self, choice: int, event: Embedded) -> list[Frame]:
        self._result = event
        return []

    def whole(self) -> Json:
        assert self._result
        tokens, rows = self._result.usage.prompt_tokens, self._result.vectors.astype("<f4", copy=False)
        vectors = (base64.b64encode(row.tobytes()).decode() if self._is_packed else row.tolist() for row in rows)
        return {
            "object": "list",
            "model": self._model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "data": [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)],
        }
