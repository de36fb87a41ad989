"""The bodies of POST /tokenize and POST /detokenize."""

from pydantic import Field, StrictInt

from manymodal.dialects.body import Body


class TokenizeBody(Body):
    prompt: str = Field(max_length=2_000_000)
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)
