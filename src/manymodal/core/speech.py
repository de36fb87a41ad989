"""A request to turn speech into text, on its way to an engine and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from manymodal.core.engine import Output
from manymodal.core.events import TokenLogprob, Usage
from manymodal.core.prompt import Prompt
from manymodal.core.tasks import Preparation

Samples = NDArray[np.float32]
SpeechTask = Literal["transcription", "translation"]


@dataclass(frozen=True)
class SpeechRequest:
    audio: bytes = field(repr=False)
    task: SpeechTask = "transcription"
    language: str | None = None
    prompt: str = ""
    temperature: float = 0.0
    time_words: bool = False
    keywords: Sequence[str] = ()
    languages: Sequence[str] = ()  # those to detect among, if `language` is not given
    choices = 1
    preparation: ClassVar[Preparation] = "media"


@dataclass(eq=False)
class Window:
    """As much audio as the model hears at once. The engine keeps its encoding here, for any further attempt."""

    samples: Samples
    encoded: Any = None


@dataclass(frozen=True, kw_only=True)
class WindowPrompt(Prompt):
    window: Window
    start_index: int  # of the token that starts the transcript, whose logits tell whether there is speech
    choose_among: Sequence[int] = ()  # if given, the likeliest of these is the whole output
    keep_attention: bool = False


class DecoderInput(NamedTuple):
    """A sequence's next tokens, and the audio that it is written from."""

    token_ids: Sequence[int]
    past: int
    cache_index: int  # which part of the self-attention cache is its own
    cross_attention_cache: Any
    attention: list[Any] | None  # if a list, the last token's [aligning heads, positions] is added to it


@dataclass(frozen=True, kw_only=True)
class WindowOutput(Output):
    """All that was written for a window."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    no_speech_prob: float
    attention: NDArray[np.float32] | None = None  # [token, head, audio position]


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """Times are in seconds from the start of the clip. The last five fields describe its whole window."""

    text: str
    start: float
    end: float
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob]
    words: Sequence[Word]
    window_start: float
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcribed:
    """The next segments of a clip, which may be none."""

    segments: Sequence[Segment]
    language: str  # of the text, by its English name
    duration: float  # of the whole clip
    usage: Usage  # so far
    untranscribed: Sequence[tuple[float, float]] = ()  # so far: from and to which second the model failed on speech
