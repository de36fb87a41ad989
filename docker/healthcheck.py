"""The images' health check. To move the port, set MANYMODAL_PORT rather than --port, so that this follows."""

import os
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ.get("MANYMODAL_PORT", 8000)), timeout=8)
connection.request("GET", "/health")
raise SystemExit(connection.getresponse().status != 200)
