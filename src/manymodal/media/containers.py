"""Opens audio and video files with FFmpeg, which may read nothing but the bytes it is given."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from manymodal.core.errors import InvalidRequest
from manymodal.media.unusable import Unusable

# No playlist format is here, since a playlist names other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr,au"
_OPEN_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
# PyAV raises IndexError for a packet of a stream that the header did not list.
_FAULTS = (av.FFmpegError, ValueError, OSError, IndexError)


@contextmanager
def refusing(where: str) -> Iterator[None]:
    """A fault in a file becomes a 400."""
    try:
        yield
        return
    except Unusable as error:
        reason = str(error)
    raise InvalidRequest(f"{where}: {reason}.", where)


@contextmanager
def opened(file: bytes, kind: str, max_pixels: int = 1) -> Iterator[InputContainer]:
    """It must have a stream of `kind`. To learn about its streams FFmpeg decodes frames, if they have `max_pixels`."""
    reason = f"the data is not a whole {kind} file in a known format"
    options = {"max_pixels": str(max_pixels)}
    try:
        with av.open(
            io.BytesIO(file), "r", options=options, container_options=_OPEN_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not any(stream.codec_context for stream in getattr(container.streams, kind)):
                raise Unusable(f"the file has no {kind} stream in a known codec")
            reason = f"the {kind} is damaged or cut short"
            yield container
    except MemoryError:  # FFmpeg's own is among the faults, but is the server's
        raise
    except _FAULTS:
        raise Unusable(reason) from None
