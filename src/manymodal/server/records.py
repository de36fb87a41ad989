"""Gives each request an id, and when it ends one log line and its place in the metrics."""

import json
import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manymodal.core.events import Usage

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
PROBES = ("/health", "/ready", "/metrics")
_CLIENT_LEFT = 499


@dataclass
class Record:
    id: str
    started: float = field(default_factory=time.monotonic)
    status: int = _CLIENT_LEFT
    model: str = ""  # as the operator named it, so it is safe as a label
    error: str = ""  # a code, since a message may quote the prompt
    body: bytes | None = None
    is_routine: bool = False  # so frequent that only its failure is logged
    samples: int = 1
    comes_by_token: bool = False  # unlike a transcript or embeddings
    first_token: float | None = None
    last_token: float = 0.0
    choices: dict[int, Usage] = field(default_factory=dict)

    def note(self, choice: int, usage: Usage) -> None:
        self.choices[choice] = usage
        self.last_token = time.monotonic()
        self.first_token = self.first_token or self.last_token

    @property
    def usage(self) -> Usage:
        return Usage.total(self.choices, self.samples)


def record_of(scope: Scope) -> Record:
    return scope["manymodal.record"]


def _as_text(fields: dict[str, Any]) -> str:
    """Anything but a plain word is quoted and escaped, so a client cannot forge a line or a field."""
    return " ".join(
        f"{key}={value if re.fullmatch(r'[A-Za-z0-9_./:-]+', str(value)) else json.dumps(value)}"
        for key, value in fields.items()
    )


class KeepRecords:
    def __init__(self, app: ASGIApp, observe: Callable[[Record, str], None], *, with_bodies: bool) -> None:
        """`observe` is given each finished record, and its route."""
        self._app = app
        self._observe = observe
        self._with_bodies = with_bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        offered = Headers(scope=scope).get("x-request-id", "")
        record = Record(offered if _USABLE_ID.fullmatch(offered) else f"req_{secrets.token_hex(12)}")
        scope["manymodal.record"] = record

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name, record.id.encode()) for name in (b"x-request-id", b"request-id")]  # OpenAI's, Anthropic's
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            self._observe(record, getattr(scope.get("route"), "path", ""))
            self._log(scope, record)

    def _log(self, scope: Scope, record: Record) -> None:
        if (record.is_routine or scope["path"] in PROBES) and record.status == 200:
            return
        fields: dict[str, Any] = {"id": record.id, "method": scope["method"], "path": scope["path"][:200]}
        fields |= {"status": record.status, "seconds": round(time.monotonic() - record.started, 3)}
        fields |= {key: value for key, value in (("model", record.model), ("error", record.error)) if value}
        if record.first_token:
            usage = record.usage
            fields["first_token_seconds"] = round(record.first_token - record.started, 3)
            fields |= {key: getattr(usage, key) for key in ("prompt_tokens", "cached_tokens", "completion_tokens")}
            fields |= {"audio_seconds": round(usage.audio_seconds, 3)} if usage.audio_seconds else {}
        if self._with_bodies and record.body:
            fields["body"] = record.body.decode(errors="replace")
        log.info("%s", _as_text(fields), extra={"fields": fields})
