"""Audio and video files made on the spot."""

import base64
import io

import av
import numpy as np
import soundfile


def url_of(data):
    return "data:application/octet-stream;base64," + base64.b64encode(data).decode()


def tone(seconds, hertz=440, rate=16000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav(samples, rate=16000, subtype="PCM_16", format="WAV"):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format=format)
    return buffer.getvalue()


def compressed(samples, rate, format, codec):
    with av.open(buffer := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = rate
        container.mux(stream.encode(frame) + stream.encode(None))
    return buffer.getvalue()


def audio_part(samples):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(samples)).decode(), "format": "wav"}}


def video(levels, fps=10, format="mp4", codec="libx264", size=(64, 48), rotation=0, times=None):
    """A frame of flat grey for each level."""
    with av.open(buffer := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, fps, width=size[0], height=size[1], pix_fmt="yuv420p", gop_size=10)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, level in enumerate(levels):
            pixels = np.full((size[1], size[0], 3), level, np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()
