"""The bytes behind a media URL."""

import asyncio
import binascii
import io
import ipaddress
import re
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import httpx

from manymodal.core.errors import InvalidRequest
from manymodal.media.time_limit import check_time
from manymodal.media.unusable import Unusable

_MAX_REDIRECTS = 5
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_SLICE = re.compile(r".{1,16384}[^%]{0,2}", re.DOTALL)  # which never ends inside an escape
# A lookup cannot be interrupted, so a slow name server would otherwise hold threads that other work needs.
_LOOKUPS = ThreadPoolExecutor(32, "name lookup")


@dataclass(frozen=True)
class FetchPolicy:
    allow_private_addresses: bool = False
    local_folder: Path | None = None
    max_bytes: int = 50 << 20
    deadline: float = 20.0


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        if ip.is_site_local:
            return False
        # These forms carry an IPv4 address, which is where the traffic ends up.
        carried = ip.ipv4_mapped or ip.sixtofour
        ip = carried or (ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip)
    return ip.is_global and not (ip.is_multicast or ip.is_reserved)


def is_web_url(url: str) -> bool:
    return _WEB_URL.match(url) is not None


def fetch(url: str, where: str, policy: FetchPolicy) -> bytes:
    check_time(where)
    url = url.strip()
    try:
        if url[:5].lower() == "data:":
            return _within_limit(_decode_data_url(url), policy)
        if policy.local_folder and url[:5].lower().startswith(("file:", "/")):
            return _read_file(url, policy.local_folder, policy)
        return asyncio.run(download(url, policy, lambda size: None))
    except Unusable as error:
        reason = str(error)
    except UnicodeError:
        reason = "the URL holds characters that are not valid text"
    raise InvalidRequest(f"{where}: {reason}.", where)


async def download(url: str, policy: FetchPolicy, on_piece: Callable[[int], None]) -> bytes:
    """`on_piece` is told the size of each piece before it is kept, and may raise."""
    try:
        async with asyncio.timeout(policy.deadline):
            return await _download(url.strip(), policy, on_piece)
    except TimeoutError:
        reason = f"the download did not finish within {policy.deadline:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
        reason = f"the download failed ({type(error).__name__})"
    raise Unusable(reason)


def _within_limit(data: bytes, policy: FetchPolicy) -> bytes:
    if len(data) > policy.max_bytes:
        raise Unusable(f"the file is larger than {policy.max_bytes:,} bytes")
    return data


def _read_file(url: str, folder: Path, policy: FetchPolicy) -> bytes:
    try:
        parts = urlsplit(url)
        path = Path(url if url.startswith("/") else url2pathname(parts.path)).resolve()
        if parts.netloc in ("", "localhost") and path.is_relative_to(folder.resolve()) and path.is_file():
            with path.open("rb") as file:
                return _within_limit(file.read(policy.max_bytes + 1), policy)
    except (OSError, ValueError, RuntimeError):
        pass
    # One message for every case, so that it tells nothing about what is on the disk.
    raise Unusable("this is not a readable file within the server's --allowed-local-media-path")


def _decode_data_url(url: str) -> bytes:
    if (comma := url.find(",")) < 0:
        raise Unusable("a data URL must look like data:image/png;base64,<data>")
    # In slices, since unquoting takes dozens of bytes for each escape.
    slices = (unquote_to_bytes(found[0]) for found in _SLICE.finditer(url, comma + 1))
    if ";base64" not in url[:comma].lower():
        return b"".join(slices)
    data = bytearray()
    for piece in slices:
        data += piece.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n")
    del data[len(data) - len(tail := data[-8:]) + len(tail.rstrip(b"=")) :]
    data += b"=" * (-len(data) % 4)
    try:
        return binascii.a2b_base64(data, strict_mode=True)
    except binascii.Error:
        raise Unusable("the data URL does not hold valid base64") from None


def _web_url(text: str) -> httpx.URL:
    if not is_web_url(text):
        raise Unusable("only data:, http: and https: URLs are accepted")
    return httpx.URL(text)


async def _checked_addresses(url: httpx.URL, policy: FetchPolicy) -> list[str]:
    look_up = partial(socket.getaddrinfo, url.raw_host, None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, look_up)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not policy.allow_private_addresses and not all(map(is_public, addresses)):
        raise Unusable("the URL leads to a private address, which needs the server's --allow-private-media")
    return addresses


async def _open(client: httpx.AsyncClient, url: httpx.URL, policy: FetchPolicy) -> httpx.Response:
    """Connect to an address that was checked: a second lookup could give another."""
    headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "manymodal"}
    for address in await _checked_addresses(url, policy):
        extensions = {"sni_hostname": url.raw_host.decode()}
        request = client.build_request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
        try:
            return await client.send(request, stream=True)
        except httpx.ConnectError:
            continue
    raise Unusable("the URL's host could not be reached")


@cache
def _tls() -> ssl.SSLContext:
    """Made once, since reading the certificates holds up the event loop."""
    return httpx.create_ssl_context(trust_env=False)


async def _download(text: str, policy: FetchPolicy, on_piece: Callable[[int], None]) -> bytes:
    url = _web_url(text)
    async with httpx.AsyncClient(verify=_tls(), trust_env=False, timeout=None) as client:
        for _ in range(_MAX_REDIRECTS + 1):
            response = await _open(client, url, policy)
            if response.has_redirect_location:
                await response.aclose()
                url = _web_url(str(url.join(response.headers["location"])))
                continue
            if not response.is_success:
                raise Unusable(f"the URL answered HTTP {response.status_code}")
            with io.BytesIO() as data:
                async for piece in response.aiter_raw():
                    if data.tell() + len(piece) > policy.max_bytes:
                        raise Unusable(f"the download is larger than {policy.max_bytes:,} bytes")
                    on_piece(len(piece))
                    data.write(piece)
                return data.getvalue()
    raise Unusable(f"the URL redirects more than {_MAX_REDIRECTS} times")
