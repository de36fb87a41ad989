"""A transcript as JSON, text, subtitles or a stream."""

import html
import math
from collections.abc import Iterable, Sequence

from manymodal.core.notices import Notice
from manymodal.core.speech import Segment, SpeechTask, Transcribed
from manymodal.dialects.reply import Frame, Json, ReplyTo, scored_token
from manymodal.dialects.speech_request import SpeechBody

_SEEKS_A_SECOND = 100


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


def _cue(segment: Segment, point: str) -> tuple[str, str]:
    """Its times and its text, which is one line, since a blank line would end the cue."""
    text = " ".join(segment.text.split()).replace("-->", "->")
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}", text


def _srt(segments: Sequence[Segment]) -> str:
    cues = (_cue(segment, ",") for segment in segments)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (_cue(segment, ".") for segment in segments)
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)


def _segment(index: int, segment: Segment) -> Json:
    return {
        "id": index,
        "seek": round(segment.window_start * _SEEKS_A_SECOND),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": list(segment.token_ids),
        "temperature": segment.temperature,
        "avg_logprob": segment.avg_logprob,
        "compression_ratio": segment.compression_ratio,
        "no_speech_prob": segment.no_speech_prob,
    }


class SpeechReply(ReplyTo[Transcribed]):
    def __init__(self, body: SpeechBody, task: SpeechTask) -> None:
        self._body = body
        self._task = "translate" if task == "translation" else "transcribe"
        self._segments: list[Segment] = []
        self._latest: Transcribed | None = None

    def frames(self, choice: int, event: Transcribed) -> list[Frame]:
        frames = []
        for segment in event.segments:
            delta = (segment.text if self._segments else segment.text.lstrip()).rstrip()
            frames.append(Frame({"type": "transcript.text.delta", "delta": delta} | self._logprobs([segment])))
            self._segments.append(segment)
        self._latest = event
        return frames

    def closing(self) -> list[Frame]:
        assert self._latest
        read, written = self._latest.usage.prompt_tokens, self._latest.usage.completion_tokens
        usage = {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        done = {"type": "transcript.text.done", "text": self._text(), "usage": usage}
        return [Frame(done | self._untranscribed() | self._logprobs(self._segments)), Frame("[DONE]")]

    def notices(self) -> list[Notice]:
        assert self._latest
        return [Notice("untranscribed", f"{start:.1f} to {end:.1f} s") for start, end in self._latest.untranscribed]

    def plain_text(self) -> str | None:
        match self._body.response_format:
            case "text":
                return self._text() + "\n"
            case "srt":
                return _srt(self._segments)
            case "vtt":
                return _vtt(self._segments)
        return None

    def whole(self) -> Json:
        assert self._latest
        duration = round(self._latest.duration, 3)
        reply = {"text": self._text(), "usage": {"type": "duration", "seconds": math.ceil(self._latest.duration)}}
        reply |= self._untranscribed()
        if self._body.response_format != "verbose_json":
            return reply | self._logprobs(self._segments)
        about: Json = {"task": self._task, "language": self._latest.language, "duration": duration}
        timed = {"segments": [_segment(*numbered) for numbered in enumerate(self._segments)]}
        if "word" in self._body.timestamp_granularities:
            words = (word for segment in self._segments for word in segment.words)
            timed["words"] = [{"word": word.text, "start": word.start, "end": word.end} for word in words]
        return about | reply | timed

    def _text(self) -> str:
        return "".join(segment.text.rstrip() for segment in self._segments).lstrip()

    def _untranscribed(self) -> Json:
        assert self._latest
        stretches = [{"start": start, "end": end} for start, end in self._latest.untranscribed]
        return {"untranscribed": stretches} if stretches else {}

    def _logprobs(self, segments: Iterable[Segment]) -> Json:
        if not self._body.include:
            return {}
        tokens = (token for segment in segments for token in segment.logprobs)
        return {"logprobs": [scored_token(token.piece, token.logprob) for token in tokens]}
