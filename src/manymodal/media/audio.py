"""From an audio file's bytes to mono samples at a model's rate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
import soxr  # type: ignore[import-untyped]
from av.container import InputContainer

from manymodal.core.speech import Samples
from manymodal.media import tracks
from manymodal.media.allowance import DECODING
from manymodal.media.containers import opened, refusing
from manymodal.media.downmix import downmix
from manymodal.media.framing.files import whole_files
from manymodal.media.framing.reading import CutShort
from manymodal.media.time_limit import OVERDUE, is_overdue
from manymodal.media.unusable import Unusable

MAX_SECONDS = 900
MAX_RECORDING_SECONDS = 4 * 3600  # for a speech model, which holds only a few windows at once
_MAX_TRACKS = 16
_FULL_RATE = 48_000  # above it, the limits shrink in proportion
_PIECE_SAMPLES = 1 << 16
_WHOLE_SAMPLES = 32 * _FULL_RATE  # a clip with no more is held whole at its own rate
_RATES = range(4_000, 384_001)
_DECODER_BYTES = 32 << 20

_Piece = tuple[Samples, int]  # [channel, sample], and the rate


@dataclass(frozen=True)
class Recording:
    """All of it has been decoded and none has been kept, so any fault has shown before work on it begins."""

    data: bytes
    where: str
    tracks: list[int]  # the one to hear, in each of the files that it joins
    seconds: Fraction
    samples: int  # in each channel, at its own rates

    def stream(self, rate: int) -> Iterator[Samples]:
        """A few seconds at a time, so that hours take no more memory than minutes."""
        with refusing(self.where):
            yield from _mono(self._pieces(), rate)

    def whole(self, rate: int) -> Iterator[Samples]:
        """In one piece for each rate that it has, resampled by the call that the models' own examples use."""
        with refusing(self.where):
            for source_rate, run in itertools.groupby(self._pieces(), lambda piece: piece[1]):
                mono = np.concatenate([downmix(*piece) for piece in run])
                yield mono if source_rate == rate else _resampled(mono, source_rate, rate)

    def _pieces(self) -> Iterator[_Piece]:
        for file, track in zip(whole_files(self.data), self.tracks, strict=True):
            yield from _pieces(file, track)


def read_recording(data: bytes, where: str, limit: int | None = None) -> Recording:
    """`limit` is in seconds."""
    chosen, length = [], _Length(limit or MAX_RECORDING_SECONDS)
    with DECODING.reserved(2 * len(data) + _DECODER_BYTES), refusing(where):
        for file in whole_files(data):
            chosen.append(_choose_track(file, length.limit))
            for _ in length.counted(_pieces(file, chosen[-1])):
                pass
        if not length.seconds:
            raise Unusable("the clip is empty")
    return Recording(data, where, chosen, length.seconds, length.samples)


def decode_audio(data: bytes, where: str, rate: int) -> Samples:
    recording = read_recording(data, where, MAX_SECONDS)
    samples, filled = np.zeros(math.ceil(recording.seconds * rate), np.float32), 0
    is_short = recording.samples <= _WHOLE_SAMPLES
    held = 2 * (recording.samples * samples.itemsize + samples.nbytes) if is_short else 0
    with DECODING.reserved(len(data) + _DECODER_BYTES + samples.nbytes + held):
        for piece in recording.whole(rate) if is_short else recording.stream(rate):
            room = samples[filled : (filled := filled + len(piece))]
            room[:] = piece[: len(room)]
    return samples


@dataclass
class _Length:
    """Counted as the samples come, because a header can lie and silence compresses to almost nothing."""

    limit: int
    seconds: Fraction = Fraction(0)
    samples: int = 0

    def counted(self, pieces: Iterable[_Piece]) -> Iterator[_Piece]:
        for channels, rate in pieces:
            self.samples += channels.shape[1]
            self.seconds += Fraction(channels.shape[1], rate)
            if self.seconds > (limit := self.limit * min(rate, _FULL_RATE) // rate):
                raise Unusable(f"the clip is longer than {limit} s")
            yield channels, rate


def _choose_track(file: bytes, limit: int) -> int:
    with opened(file, "audio") as container:
        known = [index for index, stream in enumerate(container.streams.audio) if stream.codec_context]
    if len(known) == 1:
        return known[0]
    if len(known) > _MAX_TRACKS:
        raise Unusable(f"the file has more than {_MAX_TRACKS} audio tracks")
    sounds = {index: _mono(_Length(limit).counted(_pieces(file, index)), tracks.RATE) for index in known}
    return tracks.choose_track({index: tracks.outline(sound) for index, sound in sounds.items()})


def _resampled(mono: Samples, source_rate: int, rate: int) -> Samples:
    import librosa  # it takes seconds, which a server that never needs it should not spend

    return librosa.resample(mono, orig_sr=source_rate, target_sr=rate)


def _mono(pieces: Iterable[_Piece], rate: int) -> Iterator[Samples]:
    for source_rate, run in itertools.groupby(pieces, lambda piece: piece[1]):
        resampler = soxr.ResampleStream(source_rate, rate, 1)
        for channels, _ in run:
            mono = downmix(channels, source_rate)
            yield mono if source_rate == rate else resampler.resample_chunk(mono)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _pieces(file: bytes, track: int) -> Iterator[_Piece]:
    with opened(file, "audio") as container:
        # Joined MP3s and broadcasts change their rate and their channels as they go.
        runs = itertools.groupby(_frames(container, track), lambda f: (f.sample_rate, f.layout.name, f.format.name))
        for (rate, _, _), run in runs:
            if rate not in _RATES:
                raise Unusable(f"the sample rate must be from {_RATES[0]:,} to {_RATES[-1]:,} Hz")
            to_floats = av.AudioResampler(format="fltp", frame_size=_PIECE_SAMPLES)
            for decoded in itertools.chain(run, [None]):
                for frame in to_floats.resample(decoded):
                    if not np.abs(channels := frame.to_ndarray()).max() <= 2**31:
                        raise Unusable("the clip holds samples that are not numbers")
                    yield channels.astype(np.float32, copy=False), rate


def _frames(container: InputContainer, track: int) -> Iterator[av.AudioFrame]:
    stream, name = container.streams.audio[track], container.format.name
    good = bad = samples = last_size = 0
    ends_in_a_scrap = False
    for packet in container.demux(stream):
        if is_overdue():
            raise Unusable(OVERDUE)
        if packet.size:
            # MPEG-1 audio has frames of one size, and its decoder makes do with a part of one.
            ends_in_a_scrap = packet.is_corrupt or (stream.name == "mp2" and packet.size < last_size - 1)
            last_size = packet.size
        try:
            for frame in stream.decode(packet):
                samples += frame.samples
                yield frame
            good += 1
        except av.InvalidDataError:
            # Playable MP3s hold tags and padding between frames, as when chunks of speech are joined.
            if name != "mp3":
                raise
            bad += 1
    if bad > 2 + good // 20:
        raise Unusable("the audio is damaged")
    if (ends_in_a_scrap and name in ("mpeg", "mpegts")) or (name == "flac" and samples < (stream.duration or 0)):
        raise CutShort
