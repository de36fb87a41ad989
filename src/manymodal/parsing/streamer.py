"""Turns any engine's tokens into text as they come."""

from collections.abc import AsyncGenerator, Container, Iterable
from contextlib import aclosing

from transformers import TextIteratorStreamer

from manymodal.core.engine import Output
from manymodal.tokenizing.tokenizer import Tokenizer, utf8_stream


class TokenStreamer(TextIteratorStreamer):  # type: ignore[misc]
    """Unlike its base class, it decodes each token once, never waits on a thread, and lets errors reach the reader.

    A character is sent when its last byte arrives. One that the end of the output cuts in half is never sent.
    """

    def __init__(self, tokenizer: Tokenizer, *, silent_ids: Container[int], opens_text: bool) -> None:
        super().__init__(tokenizer)
        self._silent_ids = silent_ids
        self._first = opens_text
        self._utf8 = utf8_stream()

    def put(self, value: Iterable[int]) -> None:
        data = b""
        for token_id in value:
            if token_id not in self._silent_ids:
                data += self.tokenizer.piece(token_id, first=self._first)
                self._first = False
        self.on_finalized_text(self._utf8.decode(data))

    async def read(self, outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[tuple[Output, str], None]:
        """Pair each output with the text that it completes."""
        async with aclosing(outputs):
            async for output in outputs:
                self.put([] if output.token_id is None else [output.token_id])
                yield output, self.text_queue.get_nowait()
