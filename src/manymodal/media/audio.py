"""From an audio file's bytes to mono samples at a model's rate."""

from collections.abc import Iterator

import av
import librosa
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from manymodal.media.containers import Unusable, opened
from manymodal.media.time_limit import check_time

MAX_SECONDS = 900
_MAX_SAMPLES = 48_000 * MAX_SECONDS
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


def decode_audio(data: bytes, where: str, rate: int) -> NDArray[np.float32]:
    with opened(data, where, "audio") as container:
        to_floats = av.AudioResampler(format="fltp")
        pieces, samples, source_rate = [], 0, 0
        for decoded in _frames(container):
            check_time(where)
            source_rate = source_rate or decoded.sample_rate
            if decoded.sample_rate != source_rate or source_rate not in _RATES:
                raise Unusable(f"the sample rate must be one value from {_RATES[0]:,} to {_RATES[-1]:,} Hz")
            # Counted as they come, because a header can lie and silence compresses to almost nothing.
            samples += decoded.samples
            if samples > (limit := min(MAX_SECONDS * source_rate, _MAX_SAMPLES)):
                raise Unusable(f"the clip is longer than {limit // source_rate} s")
            pieces += [frame.to_ndarray().mean(axis=0) for frame in to_floats.resample(decoded)]
        if not samples:
            raise Unusable("the clip is empty")
        mono = np.concatenate(pieces)
        if not np.abs(mono).max() <= 2**31:
            raise Unusable("the clip holds samples that are not numbers")
    return librosa.resample(mono, orig_sr=source_rate, target_sr=rate)
