"""The bodies of POST /tokenize and POST /detokenize."""

from pydantic import StrictInt

from manymodal.dialects.body import Body


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[StrictInt]
