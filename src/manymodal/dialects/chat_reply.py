"""Replies to POST /v1/chat/completions."""

from collections.abc import Sequence

from manymodal.core.events import Finish, TokenLogprob
from manymodal.dialects.reply import Json, Reply, token_label


def _entry(piece: bytes, logprob: float | None) -> Json:
    return {"token": token_label(piece), "logprob": logprob, "bytes": list(piece)}


def _logprobs(tokens: Sequence[TokenLogprob]) -> Json | None:
    content = [_entry(t.piece, t.logprob) | {"top_logprobs": [_entry(*other) for other in t.top]} for t in tokens]
    return {"content": content, "refusal": None} if content else None


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_choice(self, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}, "logprobs": _logprobs(logprobs)}

    def _chunk_choices(self, text: str, logprobs: Sequence[TokenLogprob], *, first: bool) -> list[Json]:
        if first and logprobs:  # the Python SDK's .stream() counts a first chunk's logprobs twice
            return self._chunk_choices("", (), first=True) + self._chunk_choices(text, logprobs, first=False)
        delta = {"role": "assistant"} if first else {}
        if first or text or logprobs:
            delta["content"] = text
        return [{"delta": delta, "logprobs": _logprobs(logprobs)}]

    def _finished(self, choice: Json, finish: Finish) -> Json:
        if finish.grounding:
            choice["message" if "message" in choice else "delta"]["grounding"] = finish.grounding
        return super()._finished(choice, finish)
