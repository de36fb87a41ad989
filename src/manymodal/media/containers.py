"""Opens audio and video files with FFmpeg, which may read nothing but the bytes it is given."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer

from manymodal.core.errors import InvalidRequest
from manymodal.media.cut_short import is_cut_short
from manymodal.media.images import MAX_PIXELS

# No playlist format is here, since a playlist names other files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,mp3,flac,aac,aiff,caf,amr,au"
_OPEN_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}


class Unusable(Exception):
    """Says why, in words that complete a sentence."""


@contextmanager
def opened(data: bytes, where: str, kind: str) -> Iterator[InputContainer]:
    """The file must have a stream of `kind`. Any fault in reading it becomes a 400."""
    reason = f"the data is not a whole {kind} file in a known format"
    try:
        with av.open(
            io.BytesIO(data), "r", options=DECODER_OPTIONS, container_options=_OPEN_OPTIONS, metadata_errors="ignore"
        ) as container:
            streams = getattr(container.streams, kind)
            if not streams or streams[0].codec_context is None:
                raise Unusable(f"the file has no {kind} stream in a known codec")
            reason = f"the {kind} is damaged or cut short"
            if is_cut_short(data):
                raise Unusable(f"the {kind} file is cut short: its header promises more bytes")
            yield container
        return
    except Unusable as error:
        reason = str(error)
    except (av.FFmpegError, ValueError, OSError):
        pass
    raise InvalidRequest(f"{where}: {reason}.", where)
