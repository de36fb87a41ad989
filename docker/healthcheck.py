"""The images' health check. To move the port, set MANYMODAL_PORT rather than --port, so that this follows."""

import ssl
from http.client import HTTPConnection, HTTPSConnection

from manymodal.config.port_variable import local_port


def is_healthy(connection: HTTPConnection) -> bool:
    connection.request("GET", "/health")
    return connection.getresponse().status == 200


try:
    healthy = is_healthy(HTTPConnection("127.0.0.1", local_port(), timeout=8))
except ConnectionResetError:  # as a server with --ssl-certfile answers. Its certificate is for another name
    healthy = is_healthy(
        HTTPSConnection("127.0.0.1", local_port(), timeout=8, context=ssl._create_unverified_context())
    )
raise SystemExit(not healthy)
