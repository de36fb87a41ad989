"""Sends requests that begin alike to one replica, whose cache then holds that beginning."""

import hashlib
import random
from collections.abc import Iterator

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from manymodal.core.request import Chat, Request, VideoPart
from manymodal.core.tasks import TaskRequest

# Long enough that a short system prompt does not send everybody to one place.
_PREFIX_CHARACTERS = 512
_MOST_EXTRA_REQUESTS = 8


def _opening(request: Request) -> Iterator[str]:
    """Up to the end of the first user message, which is all that every turn of a conversation shares."""
    if not isinstance(chat := request.input, Chat):
        yield str(chat.content[:_PREFIX_CHARACTERS])
        return
    yield from map(str, chat.tools[:8])
    for message in chat.messages:
        for part in message.parts:
            if isinstance(part, str):
                yield part[:_PREFIX_CHARACTERS]
            else:  # a picture is worth a long text
                source = part.source if isinstance(part, VideoPart) else part.url
                yield hashlib.sha256(str(source).encode()).hexdigest() * 8
        if message.role == "user":
            return


def prefix_of(request: TaskRequest) -> str:
    """Empty where nothing is cached between requests, so that any replica will do."""
    if not isinstance(request, Request):
        return ""
    text = ""
    for piece in _opening(request):
        if len(text := text + piece) >= _PREFIX_CHARACTERS:
            break
    return hashlib.sha256(text[:_PREFIX_CHARACTERS].encode()).hexdigest()


class PrefixRouter(RequestRouter):
    """Rendezvous hashing, so that adding or losing a replica moves only its own share of the prefixes."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        shared = pending_request.kwargs.get("prefix") if pending_request else None
        prefix = shared or str(random.random())
        load = {r.replica_id: self.replica_queue_len_cache.get(r.replica_id) or 0 for r in candidate_replicas}
        bound = min(load.values(), default=0) + (_MOST_EXTRA_REQUESTS if shared else 0)

        def rank(replica: RunningReplica) -> tuple[bool, bytes]:
            weight = hashlib.sha256(f"{prefix} {replica.replica_id.unique_id}".encode()).digest()
            return load[replica.replica_id] > bound, weight

        return [[replica] for replica in sorted(candidate_replicas, key=rank)]
