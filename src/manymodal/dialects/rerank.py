"""POST /rerank in the shapes of Cohere, Jina and vLLM, and vLLM's POST /score."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.options import Truncation
from manymodal.core.rerank import Scored, ScoreRequest
from manymodal.dialects.body import Body
from manymodal.dialects.generation import TruncationFields
from manymodal.dialects.reply import Frame, Json, ReplyTo

_TEXTS: Json = {"type": ["string", "object", "array"]}
_PAIR_FIELDS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
_MEDIA_KEYS = ("image", "image_url", "video", "audio")


def _listed(given: Any, name: str) -> list[Any]:
    items = given if isinstance(given, list) else [given]
    if not items:
        raise InvalidRequest(f"{name} is empty.", name)
    if len(items) > limits.EMBEDDING_INPUTS:
        raise InvalidRequest(f"{name} has {len(items)} items; the limit is {limits.EMBEDDING_INPUTS}.", name)
    return items


def _text_of(item: Any, name: str, where: str) -> str:
    """A string, an object with `text` as Cohere and Jina have it, or one with vLLM's `content` parts."""
    if isinstance(item, str):
        return item
    parts = item["content"] if isinstance(item, dict) and "text" not in item and "content" in item else [item]
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        parts = [{}]
    if any(part.get(key) for part in parts for key in _MEDIA_KEYS if "text" not in part or key == "image"):
        raise Unsupported(f"{where} holds media, but only text is scored.", name)
    if not all(isinstance(part.get("text"), str) for part in parts):
        raise InvalidRequest(f"{where} must be a string, or an object whose 'text' is one.", name)
    return "\n".join(part["text"] for part in parts)


def _texts_of(given: Any, name: str) -> list[str]:
    return [_text_of(item, name, f"{name}[{index}]") for index, item in enumerate(_listed(given, name))]


def _ranked_text(document: Any, fields: Sequence[str], where: str) -> str:
    """Several fields become a line each, with their names."""
    document = {"text": document} if isinstance(document, str) else document
    found = (
        {key: document[key] for key in fields if document.get(key) is not None} if isinstance(document, dict) else {}
    )
    if not found:
        raise InvalidRequest(f"{where} has none of the rank_fields.", "rank_fields")
    texts = {key: x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for key, x in found.items()}
    return "\n".join(f"{key}: {text}" if len(fields) > 1 else text for key, text in texts.items())


def _check_finite(documents: Any) -> None:
    """Their other keys go back in the reply, which is strict JSON."""
    try:
        json.dumps([item for item in _listed(documents, "documents") if isinstance(item, dict)], allow_nan=False)
    except ValueError:
        reason = "A document holds NaN or infinity, which cannot be sent back. Set return_documents to false."
        raise InvalidRequest(reason, "documents") from None


class _ScoringBody(TruncationFields, Body):
    model_config = ConfigDict(extra="allow")

    max_tokens_per_query: StrictInt = Field(0, ge=0)  # 0 is no limit
    max_tokens_per_doc: StrictInt = Field(0, ge=0)
    truncation: bool = False  # Jina's name for a truncate_prompt_tokens of -1
    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=limits.KEYS_IN_A_KNOWN_OBJECT)
    # The others are its names in earlier versions of vLLM.
    use_activation: bool = Field(True, validation_alias=AliasChoices("use_activation", "activation", "softmax"))
    normalize: bool = False

    def _request(
        self, task: Literal["rerank", "score"], queries: list[str], documents: list[str], fields: tuple[str, str]
    ) -> ScoreRequest:
        if self.normalize and not self.use_activation:
            raise InvalidRequest("normalize applies a sigmoid, so use_activation cannot be false.", "normalize")
        variables, side = dict(self.chat_template_kwargs), self.truncation_side or "right"
        if not isinstance(instruction := variables.pop("instruction", None) or self.instruction, str | None):
            raise InvalidRequest("chat_template_kwargs.instruction must be a string.", "chat_template_kwargs")
        return ScoreRequest(
            queries,
            documents,
            task,
            fields,
            self.asked_truncation(side) or (Truncation(None, side) if self.truncation else None),
            side,
            self.max_tokens_per_query or None,
            self.max_tokens_per_doc or None,
            instruction,
            variables,
            "sigmoid" if self.normalize else "own" if self.use_activation else "none",
        )


class RerankBody(_ScoringBody):
    query: Any = Field(json_schema_extra={"type": ["string", "object"]})
    documents: Any = Field(json_schema_extra=_TEXTS)
    top_n: StrictInt = Field(0, ge=0)  # 0 is all
    return_documents: bool | None = None
    rank_fields: list[str] = Field([], max_length=limits.KEYS_IN_A_KNOWN_OBJECT)

    def translate(self) -> ScoreRequest:
        if getattr(self, "return_embeddings", False):
            raise Unsupported("A reranker gives no embeddings.", "return_embeddings")
        if isinstance(spans := getattr(self, "relevant_spans", None), dict) and spans.get("mode") == "enabled":
            raise Unsupported("A reranker scores whole documents, and gives no spans.", "relevant_spans")
        if not (query := _text_of(self.query, "query", "query")):
            raise InvalidRequest("query is empty.", "query")
        if fields := self.rank_fields:
            given = enumerate(_listed(self.documents, "documents"))
            texts = [_ranked_text(document, fields, f"documents[{index}]") for index, document in given]
        else:
            texts = _texts_of(self.documents, "documents")
        if self.return_documents is not False:
            _check_finite(self.documents)
        return self._request("rerank", [query], texts, ("query", "documents"))


class ScoreBody(_ScoringBody):
    queries: Any = Field(None, json_schema_extra=_TEXTS)
    documents: Any = Field(None, json_schema_extra=_TEXTS)
    text_1: Any = Field(None, json_schema_extra=_TEXTS)
    text_2: Any = Field(None, json_schema_extra=_TEXTS)

    def translate(self) -> ScoreRequest:
        given = {name for pair in _PAIR_FIELDS for name in pair if getattr(self, name, None) is not None}
        if not (fields := next((pair for pair in _PAIR_FIELDS if given == set(pair)), None)):
            raise InvalidRequest("Send either queries and documents, or text_1 and text_2.", "queries")
        queries, documents = (_texts_of(getattr(self, name), name) for name in fields)
        if len(queries) not in (1, len(documents)):
            reason = f"{fields[0]} has {len(queries)} items, but must have one, or one for each of the {len(documents)}"
            raise InvalidRequest(f"{reason} in {fields[1]}.", fields[0])
        return self._request("score", queries, documents, fields)


def ranking(scores: Sequence[float], top_n: int | None) -> list[Json]:
    """The best first, and equals in their own order."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [{"index": index, "relevance_score": scores[index]} for index in order[: top_n or None]]


class _ScoringReply(ReplyTo[Scored]):
    _scored: Scored

    def __init__(self, model: str) -> None:
        self._model = model

    def frames(self, choice: int, event: Scored) -> list[Frame]:
        self._scored = event
        return []

    def _head(self, kind: str) -> Json:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._scored.usage.prompt_tokens)
        return {"id": f"{kind}-{secrets.token_hex(16)}", "object": "list", "model": self._model, "usage": usage}


class RerankReply(_ScoringReply):
    def __init__(self, body: RerankBody, request: ScoreRequest, model: str, version: int) -> None:
        """Cohere's second version gives no documents back, where Jina and vLLM do."""
        super().__init__(model)
        self._body, self._texts, self._version = body, request.documents, version
        self._with_documents = version == 1 if body.return_documents is None else body.return_documents

    def whole(self) -> Json:
        results, given = ranking(self._scored.scores, self._body.top_n), _listed(self._body.documents, "documents")
        for result in results if self._with_documents else ():
            own = given[result["index"]]
            result["document"] = {"text": self._texts[result["index"]]} | (own if isinstance(own, dict) else {})
        meta = {
            "api_version": {"version": str(self._version)},
            "billed_units": {"search_units": 1},
            "tokens": {"input_tokens": self._scored.usage.prompt_tokens},
        }
        return self._head("rerank") | {"meta": meta, "results": results}


class ScoreReply(_ScoringReply):
    def whole(self) -> Json:
        head = self._head("score")
        head["usage"]["completion_tokens"] = 0
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(self._scored.scores)]
        return head | {"created": int(time.time()), "data": data}
