"""From an engine's outputs to one choice's events: text, stop strings, logprobs and usage."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence, Set
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from manymodal.core.engine import Output, Score
from manymodal.core.events import Event, Finish, Text, TokenLogprob, Usage
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.parsing.reasoning import ReasoningSplitter
from manymodal.parsing.stop import StopMatcher
from manymodal.parsing.streamer import TokenStreamer
from manymodal.tokenizing.tokenizer import Tokenizer


def _logprob(tokenizer: Tokenizer, token_id: int, score: Score | None, offset: int) -> TokenLogprob:
    if score is None:
        return TokenLogprob(tokenizer.piece(token_id), None, (), offset)
    top = [(tokenizer.piece(other), logprob) for other, logprob in score.top]
    return TokenLogprob(tokenizer.piece(token_id), score.logprob, top, offset)


def _prompt_logprobs(tokenizer: Tokenizer, prompt: Prompt, scores: Sequence[Score]) -> list[TokenLogprob]:
    assert prompt.echo
    rows = zip(prompt.token_ids, [None, *scores], prompt.echo.offsets, strict=True)
    return [_logprob(tokenizer, token_id, score, offset) for token_id, score, offset in rows]


async def text_events(
    outputs: AsyncGenerator[Output, None],
    tokenizer: Tokenizer,
    prompt: Prompt,
    sampling: Sampling,
    hidden_ids: Set[int],
) -> AsyncGenerator[Event, None]:
    silent_ids = hidden_ids | sampling.stop_token_ids
    structure = sampling.reading
    streamer = TokenStreamer(
        tokenizer, silent_ids=silent_ids, opens_text=prompt.opens_reply and not structure.formatted
    )
    stops = StopMatcher(sampling.stop)
    splitter = ReasoningSplitter(structure)  # only counts: a later count would lag by what stops hold back
    generated = offset = 0
    async with aclosing(streamer.read(outputs)) as pieces:
        async for output, piece in pieces:
            if generated == 0 and prompt.echo:
                scores = _prompt_logprobs(tokenizer, prompt, output.prompt_scores) if sampling.score_prompt else []
                yield Text(prompt.echo.text, scores, Usage(len(prompt.token_ids), 0, output.cached_tokens))
                offset = len(prompt.echo.text)
            generated += output.token_id is not None
            if output.token_id not in sampling.stop_token_ids:
                splitter.feed(piece)
            usage = Usage(len(prompt.token_ids), generated, output.cached_tokens, splitter.pieces)
            if output.token_id is not None:
                scores = [_logprob(tokenizer, output.token_id, output.score, offset)] if output.score else []
                offset += len(piece)
                yield Text(stops.feed(piece, final=output.finish_reason is not None), scores, usage, output.token_id)
            if stops.found or output.finish_reason:
                break
    # "stop" promises an answer that fits its format.
    reason = ("length" if structure.formatted else "stop") if stops.found else output.finish_reason
    assert reason, "the engine ended a stream without a reason"
    yield Finish(reason, usage, stop_string=stops.found)


async def trimmed(events: AsyncGenerator[Event, None]) -> AsyncGenerator[Event, None]:
    """Without whitespace at either end of the text."""
    held, started = "", False
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text):
                text = held + event.text if started else event.text.lstrip()
                event = replace(event, text=text.rstrip())
                held, started = text[len(event.text) :], started or bool(text)
            yield event


async def with_grounding(
    events: AsyncGenerator[Event, None], read: Callable[[str], Mapping[str, Any] | None]
) -> AsyncGenerator[Event, None]:
    """With what `read` finds in the whole text added to the finish."""
    pieces = []
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text):
                pieces.append(event.text)
            yield replace(event, grounding=read("".join(pieces))) if isinstance(event, Finish) else event
