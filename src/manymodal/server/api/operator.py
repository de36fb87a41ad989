"""The routes that operators and their probes use."""

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from manymodal.core.errors import Conflict, EngineUnavailable
from manymodal.dialects.reply import Json
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.serving.hosted import HostedModel

router = APIRouter()


def _status(hosted: HostedModel) -> Json:
    resident, engine = hosted.plan and hosted.state != "unloaded", hosted.model.engine if hosted.model else None
    return {
        "id": hosted.name,
        "aliases": hosted.entry.aliases,
        "state": hosted.state,
        "pinned": hosted.entry.pinned,
        "engine": engine.name if engine else None,
        "weights_bytes": hosted.footprint.weights if resident else 0,
        "kv_cache_bytes": hosted.footprint.cache if resident else 0,
        "requests_in_flight": hosted.requests_in_flight,
        "error": hosted.fault() or hosted.last_error,
    } | ({} if hosted.replicas is None else {"replicas": hosted.replicas})


@router.get("/health")
async def health(request: Request) -> Json:
    for hosted in catalog_of(request):
        if fault := hosted.fault():
            raise EngineUnavailable(f"{hosted.name}: {fault}")
    return {"status": "ok"}


@router.get("/ready")
async def ready(request: Request) -> Json:
    await health(request)
    for hosted in catalog_of(request):
        if catalog_of(request).must_be_loaded(hosted) and hosted.state != "loaded":
            raise EngineUnavailable(f"{hosted.name} should be loaded, but is not. {hosted.last_error or ''}".strip())
        if hosted.requests_in_flight >= hosted.entry.max_num_queued_reqs:
            raise EngineUnavailable(f"{hosted.name}'s queue is full.")
    return {"status": "ready"}


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/admin/models")
async def model_states(request: Request) -> Json:
    return {"object": "list", "data": [_status(hosted) for hosted in catalog_of(request)]}


@router.post("/admin/models/{name:path}/load")
async def load_model(request: Request, name: str) -> Json:
    hosted = find_model(request, name)
    await catalog_of(request).load(hosted)
    return _status(hosted)


@router.post("/admin/models/{name:path}/unload")
async def unload_model(request: Request, name: str) -> Json:
    hosted = find_model(request, name)
    if hosted.entry.pinned:
        raise Conflict(f"{hosted.name} is pinned, so it stays loaded.", "model")
    await catalog_of(request).unload(hosted)
    return _status(hosted)
