"""Audio and video as FFmpeg writes them, to a file or to a pipe, where it cannot go back to fill in sizes."""

import io

import av
import numpy as np

from tests.support.clips import tone

RATE = 48_000
FRAGMENTED = {"movflags": "frag_keyframe+empty_moov", "frag_duration": "300000"}


class Pipe:
    def __init__(self):
        buffer = io.BytesIO()
        self.write, self.getvalue = buffer.write, buffer.getvalue


def hissing_tone(seconds, hertz=440):
    """The hiss keeps a compressed file from being mostly header."""
    samples = tone(seconds, hertz, RATE)
    return samples + np.random.default_rng(0).normal(0, 0.02, len(samples)).astype(np.float32)


def recorded(format, codec, *tracks, piped=False, options=None):
    with av.open(file := Pipe() if piped else io.BytesIO(), "w", format, options=options) as container:
        streams = [container.add_stream(codec, RATE, layout="mono") for _ in tracks]
        for start in range(0, len(tracks[0]), 1000):
            for stream, samples in zip(streams, tracks, strict=True):
                frame = av.AudioFrame.from_ndarray(samples[None, start : start + 1000], format="flt", layout="mono")
                frame.sample_rate, frame.pts = RATE, start
                container.mux(stream.encode(frame))
        for stream in streams:
            container.mux(stream.encode(None))
    return file.getvalue()


def filmed(format, codec, *, piped=False, options=None):
    """Twenty frames of noise."""
    with av.open(file := Pipe() if piped else io.BytesIO(), "w", format, options=options) as container:
        pixel_format = "rgb8" if codec == "gif" else "yuv420p"
        stream = container.add_stream(codec, 25, width=64, height=48, pix_fmt=pixel_format, gop_size=5)
        for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
