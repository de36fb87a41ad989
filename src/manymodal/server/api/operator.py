"""The routes that operators and their probes use."""

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from manymodal.core.errors import Conflict, EngineUnavailable
from manymodal.dialects.reply import Json
from manymodal.runtime.slot import Slot
from manymodal.server.api.shared import catalog_of, find_slot

router = APIRouter()


def _status(slot: Slot) -> Json:
    resident, engine = slot.plan and slot.state != "unloaded", slot.model.engine if slot.model else None
    return {
        "id": slot.name,
        "aliases": slot.entry.aliases,
        "state": slot.state,
        "pinned": slot.entry.pinned,
        "engine": engine.name if engine else None,
        "weights_bytes": slot.footprint.weights if resident else 0,
        "kv_cache_bytes": slot.footprint.cache if resident else 0,
        "requests_in_flight": slot.requests_in_flight,
        "error": slot.fault() or slot.last_error,
    } | ({} if slot.replicas is None else {"replicas": slot.replicas})


@router.get("/health")
async def health(request: Request) -> Json:
    for slot in catalog_of(request):
        if fault := slot.fault():
            raise EngineUnavailable(f"{slot.name}: {fault}")
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> Json:
    await health(request)
    for slot in catalog_of(request):
        if catalog_of(request).must_be_loaded(slot) and slot.state != "loaded":
            raise EngineUnavailable(f"{slot.name} should be loaded, but is not. {slot.last_error or ''}".strip())
        if slot.requests_in_flight >= slot.entry.max_num_queued_reqs:
            raise EngineUnavailable(f"{slot.name}'s queue is full.")
    return {"status": "ready"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/admin/models")
async def model_states(request: Request) -> Json:
    return {"object": "list", "data": [_status(slot) for slot in catalog_of(request)]}


@router.post("/admin/models/{name:path}/load")
async def load_model(request: Request, name: str) -> Json:
    slot = find_slot(request, name)
    await catalog_of(request).load(slot)
    return _status(slot)


@router.post("/admin/models/{name:path}/unload")
async def unload_model(request: Request, name: str) -> Json:
    slot = find_slot(request, name)
    if slot.entry.pinned:
        raise Conflict(f"{slot.name} is pinned, so it stays loaded.", "model")
    await catalog_of(request).unload(slot)
    return _status(slot)
