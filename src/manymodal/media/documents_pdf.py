"""A PDF's pages, read within limits and remembered, since every turn of a conversation sends the file again."""

import hashlib
import json
import logging
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
from cachetools import LRUCache

from manymodal.core import limits
from manymodal.core.errors import InvalidRequest
from manymodal.media import documents_pdfium
from manymodal.media.allowance import DECODING, LARGEST_JOB_BYTES
from manymodal.media.time_limit import check_time

log = logging.getLogger(__name__)

MAX_PAGES = 500
MAX_PAGES_AS_PICTURES = 100
MAX_PICTURE_BYTES = 48 << 20  # as data URLs
SECONDS = 30
MEMORY_BYTES = LARGEST_JOB_BYTES
USUAL_BYTES = 192 << 20  # two such readers leave room to decode pictures beside them
_AT_ONCE = 2
_RECENT_BYTES = 64 << 20
_BYTES_A_PAGE = 512  # the objects around its text
_POLL_SECONDS = 0.02


class Page(NamedTuple):
    text: str
    has_graphics: bool  # pictures, or where there is no text, any mark at all
    picture: str | None  # a data URL


def _size(pages: tuple[Page, ...]) -> int:
    return sum(sys.getsizeof(page.text) + len(page.picture or "") + _BYTES_A_PAGE for page in pages) + _BYTES_A_PAGE


_recent: LRUCache[tuple[bytes, bool], tuple[Page, ...]] = LRUCache(_RECENT_BYTES, _size)
_lock = threading.Lock()
_readers = threading.Semaphore(_AT_ONCE)


def read_pdf(data: bytes, where: str, *, with_pictures: bool) -> tuple[Page, ...]:
    key = (hashlib.sha256(data).digest(), with_pictures)
    with _lock:
        if (known := _recent.get(key)) is not None:
            return known
    # Pdfium would mend such a file, and read what is left of it or an earlier revision.
    if max(data.rfind(mark) for mark in (b"%%EOF", b"startxref", b"trailer")) < data.rfind(b"endobj"):
        raise InvalidRequest(f"{where}: the PDF is cut short.", where)
    while not _readers.acquire(timeout=_POLL_SECONDS):
        check_time(where)
    try:
        # Nothing in a PDF says what it will need, so a reader that outgrows its share starts again, alone.
        for share in (USUAL_BYTES, MEMORY_BYTES):
            with DECODING.reserved(share):
                if output := _run_reader(data, where, with_pictures, share):
                    break
    finally:
        _readers.release()
    if isinstance(result := json.loads(output), str):
        raise InvalidRequest(f"{where}: {result}.", where)
    pages = tuple(Page(**page) for page in result)
    with _lock, suppress(ValueError):  # it is larger than the whole cache
        _recent[key] = pages
    return pages


def _run_reader(data: bytes, where: str, with_pictures: bool, share: int) -> bytes:
    """Empty if it outgrew its share. Under a hard limit that low, pdfium could leave a picture out and go on."""
    bounds = (MAX_PAGES_AS_PICTURES, MAX_PICTURE_BYTES) if with_pictures else (MAX_PAGES, limits.PROMPT_CHARACTERS)
    settings = (int(with_pictures), *bounds, MEMORY_BYTES, SECONDS + 1)
    command = [sys.executable, "-P", documents_pdfium.__file__, *map(str, settings)]
    deadline, pipe = time.monotonic() + SECONDS, subprocess.PIPE
    # In a session of its own, so that Ctrl-C drains the server and leaves this to finish.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as reader:
        try:
            assert reader.stdin
            with suppress(BrokenPipeError), reader.stdin as file:
                file.write(data)
            reader.stdin = None
            while time.monotonic() < deadline:
                check_time(where)
                with suppress(subprocess.TimeoutExpired):
                    output, errors = reader.communicate(timeout=_POLL_SECONDS)
                    break
                if share < MEMORY_BYTES and _resident_bytes(reader.pid) > share:
                    return b""
            else:
                raise InvalidRequest(f"{where}: reading the PDF took more than {SECONDS} s. Send fewer pages.", where)
        finally:
            reader.kill()
    if reader.returncode:
        log.warning("The PDF reader ended with status %s: %r", reader.returncode, errors[-300:])
        raise InvalidRequest(f"{where}: the PDF is damaged, or needs more than {MEMORY_BYTES >> 20} MiB.", where)
    return output


def _resident_bytes(pid: int) -> int:
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.NoSuchProcess:
        return 0
