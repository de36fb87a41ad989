"""The bodies of POST /tokenize and POST /detokenize."""

from dataclasses import replace

from pydantic import Field, StrictInt

from manymodal.core.errors import InvalidRequest, Unsupported
from manymodal.core.request import Request
from manymodal.dialects.body import Body, Items
from manymodal.dialects.chat_request import ChatBody, ChatMessage


class TokenizeBody(ChatBody):
    """A text, or all that a chat request makes its prompt from."""

    prompt: str | None = Field(None, max_length=2_000_000)
    messages: Items[ChatMessage] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def as_chat(self) -> Request | None:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequest("Either 'prompt' or 'messages' is required, but not both.", "prompt")
        if not self.messages:
            return None
        if self.add_special_tokens:
            reason = "The chat template places the special tokens. Leave add_special_tokens out."
            raise Unsupported(reason, "add_special_tokens")
        (request,) = self.translate()
        return replace(request, options=replace(request.options, only_tokenize=True))


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
