"""The address that a daemon or a cluster listens on."""

import socket

from manymodal.core.errors import LoadError


def _port_error(host: str, port: int, error: OSError) -> LoadError:
    return LoadError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another with --host or --port.")


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _port_error(host, port, error) from error
    return listener


def url_of(host: str, port: int, *, https: bool = False) -> str:
    scheme, host = "https" if https else "http", {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}/v1" if ":" in host else f"{scheme}://{host}:{port}/v1"


def listen(listener: socket.socket) -> None:
    try:
        listener.listen()
    except OSError as error:  # another process has taken the port since `bind`
        host, port = listener.getsockname()[:2]
        raise _port_error(host, port, error) from error
