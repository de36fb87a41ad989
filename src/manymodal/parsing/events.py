"""From an engine's outputs to one choice's events: text, stop strings, logprobs and usage."""

from collections.abc import AsyncGenerator, Callable, Mapping, Set
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from manymodal.core.engine import Output, Score
from manymodal.core.events import Event, Finish, PromptReport, RankedToken, Text, TokenLogprob, Usage
from manymodal.core.prompt import Prompt
from manymodal.core.sampling import Sampling
from manymodal.parsing.reasoning import ReasoningSplitter
from manymodal.parsing.stop import StopMatcher
from manymodal.parsing.streamer import TokenStreamer
from manymodal.tokenizing.tokenizer import Tokenizer


def _logprob(tokenizer: Tokenizer, token_id: int, score: Score | None, offset: int, alternatives: int) -> TokenLogprob:
    if score is None:
        return TokenLogprob(tokenizer.piece(token_id), None, (), offset)
    top = [(tokenizer.piece(other), logprob) for other, logprob in score.top[:alternatives]]
    return TokenLogprob(tokenizer.piece(token_id), score.logprob, top, offset)


def _ranked(tokenizer: Tokenizer, token_id: int, score: Score, alternatives: int) -> list[RankedToken]:
    found = {token_id: (score.logprob, score.rank or 1)}
    found |= {other: (logprob, rank) for rank, (other, logprob) in enumerate(score.top[:alternatives], 1)}
    return [RankedToken(other, tokenizer.piece(other), *values) for other, values in found.items()]


def _about_prompt(tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling, first: Output) -> Text:
    """Its echo and its report."""
    ids, scores = prompt.token_ids, first.prompt_scores
    echoed, ranked = [], None
    if prompt.echo and sampling.logprobs is not None:
        rows = zip(ids, [None, *scores], prompt.echo.offsets, strict=True)
        echoed = [_logprob(tokenizer, *row, sampling.logprobs) for row in rows]
    if sampling.prompt_logprobs is not None:
        ranked = [_ranked(tokenizer, *row, sampling.prompt_logprobs) for row in zip(ids[1:], scores, strict=True)]
    report = PromptReport(ids if sampling.return_token_ids else None, ranked)
    return Text(prompt.echo.text if prompt.echo else "", echoed, Usage(len(ids), 0, first.cached_tokens), prompt=report)


async def text_events(
    outputs: AsyncGenerator[Output, None],
    tokenizer: Tokenizer,
    prompt: Prompt,
    sampling: Sampling,
    hidden_ids: Set[int],
) -> AsyncGenerator[Event, None]:
    silent_ids = frozenset(hidden_ids if sampling.skip_special_tokens else ())
    if not sampling.include_stop:
        silent_ids |= sampling.stop_token_ids
    structure = sampling.reading
    streamer = TokenStreamer(
        tokenizer, silent_ids=silent_ids, opens_text=prompt.opens_reply and not structure.formatted
    )
    stops = StopMatcher(sampling.stop, inclusive=sampling.include_stop)
    splitter = ReasoningSplitter(structure)  # only counts: a later count would lag by what stops hold back
    generated = offset = 0
    async with aclosing(streamer.read(outputs)) as pieces:
        async for output, piece in pieces:
            if generated == 0 and (prompt.echo or sampling.return_token_ids or sampling.prompt_logprobs is not None):
                yield (opening := _about_prompt(tokenizer, prompt, sampling, output))
                offset = len(opening.text)
            generated += output.token_id is not None
            if output.token_id not in sampling.stop_token_ids:
                splitter.feed(piece)
            usage = Usage(len(prompt.token_ids), generated, output.cached_tokens, splitter.pieces)
            if output.token_id is not None:
                score = output.score
                scores = [_logprob(tokenizer, output.token_id, score, offset, len(score.top))] if score else []
                offset += len(piece)
                is_last, is_early = output.finish_reason is not None, generated <= sampling.min_tokens
                yield Text(stops.feed(piece, final=is_last, too_early=is_early), scores, usage, output.token_id)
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
