"""From an audio file's bytes to mono samples at a model's rate."""

import itertools
from collections.abc import Iterator

import av
import librosa
import numpy as np
import soxr  # type: ignore[import-untyped]
from av.container import InputContainer
from numpy.typing import NDArray

from manymodal.media.containers import Unusable, opened
from manymodal.media.time_limit import check_time

MAX_SECONDS = 900
MAX_RECORDING_SECONDS = 4 * 3600  # for a speech model, which holds only a few windows at once
_FULL_RATE = 48_000  # above it, the limits shrink in proportion
_PIECE_SAMPLES = 1 << 16
_RATES = range(4_000, 384_001)


def _frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    good = bad = 0
    stream = container.streams.audio[0]
    for packet in container.demux(stream):
        try:
            yield from stream.decode(packet)
            good += 1
        except av.InvalidDataError:
            # Playable MP3s hold tags and padding between frames, as when chunks of speech are joined.
            if container.format.name != "mp3":
                raise
            bad += 1
    if bad > 2 + good // 20:
        raise Unusable("the audio is damaged")


def _checked_frames(container: InputContainer, where: str, seconds: int) -> Iterator[av.AudioFrame]:
    samples = source_rate = 0
    for frame in _frames(container):
        check_time(where)
        source_rate = source_rate or frame.sample_rate
        if frame.sample_rate != source_rate or source_rate not in _RATES:
            raise Unusable(f"the sample rate must be one value from {_RATES[0]:,} to {_RATES[-1]:,} Hz")
        # Counted as they come, because a header can lie and silence compresses to almost nothing.
        samples += frame.samples
        if samples > (limit := seconds * min(source_rate, _FULL_RATE)):
            raise Unusable(f"the clip is longer than {limit // source_rate} s")
        yield frame
    if not samples:
        raise Unusable("the clip is empty")


def _mono_pieces(data: bytes, where: str, seconds: int) -> Iterator[tuple[NDArray[np.float32], int]]:
    """Each comes with the file's rate."""
    with opened(data, where, "audio") as container:
        to_floats = av.AudioResampler(format="fltp", frame_size=_PIECE_SAMPLES)
        for decoded in itertools.chain(_checked_frames(container, where, seconds), [None]):
            for frame in to_floats.resample(decoded):
                mono = frame.to_ndarray().mean(axis=0)
                if not np.abs(mono).max() <= 2**31:
                    raise Unusable("the clip holds samples that are not numbers")
                yield mono, frame.sample_rate


def decode_audio(data: bytes, where: str, rate: int) -> NDArray[np.float32]:
    pieces, rates = zip(*_mono_pieces(data, where, MAX_SECONDS), strict=True)
    return librosa.resample(np.concatenate(pieces), orig_sr=rates[0], target_sr=rate)


def measure_recording(data: bytes, where: str) -> float:
    """Its length in seconds. All of it is decoded and none is kept, so any fault shows before work on it begins."""
    samples, rate = 0, 1
    for piece, rate in _mono_pieces(data, where, MAX_RECORDING_SECONDS):  # noqa: B007
        samples += len(piece)
    return samples / rate


def stream_recording(data: bytes, where: str, rate: int) -> Iterator[NDArray[np.float32]]:
    """A few seconds at a time, so that hours take no more memory than minutes."""
    resampler = None
    for piece, source_rate in _mono_pieces(data, where, MAX_RECORDING_SECONDS):
        resampler = resampler or soxr.ResampleStream(source_rate, rate, 1)
        yield resampler.resample_chunk(piece)
    if resampler:
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
