"""The limit on a reply's tokens, in Responses and Messages."""

from typing import Annotated

from pydantic import BeforeValidator

# -1 is llama.cpp's and LM Studio's way to say that there is none.
TokenLimit = Annotated[int | None, BeforeValidator(lambda limit: None if limit == -1 else limit)]
