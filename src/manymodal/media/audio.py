"""From an audio file's bytes to mono samples at a model's rate."""

import av
import librosa
import numpy as np
from numpy.typing import NDArray

from manymodal.media.containers import Deadline, Unusable, opened

MAX_SECONDS = 900
_MAX_SAMPLES = 48_000 * MAX_SECONDS
_RATES = range(4_000, 384_001)


def decode_audio(data: bytes, where: str, rate: int) -> NDArray[np.float32]:
    with opened(data, where, "audio") as container:
        deadline, to_floats = Deadline(), av.AudioResampler(format="fltp")
        pieces, samples, source_rate = [], 0, 0
        for decoded in container.decode(audio=0):
            deadline.check()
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
