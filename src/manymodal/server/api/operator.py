"""The routes that operators and their probes use."""

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from manymodal.core.errors import Conflict, EngineUnavailable
from manymodal.dialects.reply import Json
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.serving.hosted import Hosted

router = APIRouter()


def status_of(hosted: Hosted) -> Json:
    base, download = hosted.base, hosted.download
    cache = base.footprint.cache if hosted is base and hosted.memory else 0
    return (
        {
            "id": hosted.name,
            "parent": None if hosted is base else base.name,
            "aliases": base.entry.aliases if hosted is base else [],
            "state": "downloading" if download else hosted.state,
            "pinned": hosted.is_pinned,
            "engine": base.model.engine.name if base.model else None,
            "weights_bytes": base.footprint.weights if hosted is base and hosted.memory else hosted.memory,
            "kv_cache_bytes": cache,
            "requests_in_flight": hosted.requests_in_flight,
            "error": base.fault() or hosted.last_error,
        }
        | ({"download": download._asdict()} if download else {})
        | ({} if base.replicas is None else {"replicas": base.replicas})
    )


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
    pending = [status_of(hosted) | {"pending": True} for hosted in catalog_of(request).pending]
    return {"object": "list", "data": [*map(status_of, catalog_of(request).served), *pending]}


@router.post("/admin/models/{name:path}/load")
async def load_model(request: Request, name: str) -> Json:
    hosted = find_model(request, name)
    await catalog_of(request).load(hosted)
    return status_of(hosted)


@router.post("/admin/models/{name:path}/unload")
async def unload_model(request: Request, name: str) -> Json:
    hosted = find_model(request, name)
    if hosted.is_pinned:
        raise Conflict(f"{hosted.name} is pinned, so it stays loaded.", "model")
    await catalog_of(request).unload(hosted)
    return status_of(hosted)
