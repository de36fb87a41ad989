"""What is served here. Nothing is loaded to find out."""

from collections.abc import Sequence

from fastapi import APIRouter, Request

from manymodal.dialects.reply import Json
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.serving.hosted import HostedModel

router = APIRouter()


async def _cards(request: Request, models: Sequence[HostedModel]) -> list[Json]:
    await catalog_of(request).describe(models)
    return [
        {
            "id": hosted.name,
            "object": "model",
            "created": hosted.created,
            "owned_by": "manymodal",
            "max_model_len": known.context_length if (known := hosted.known_description()) else None,
            "input_modalities": list(known.input_kinds) if known else None,
            "task": known.tasks[0] if known else None,
            "chats_about_text": family.chats_about_text if (family := hosted.known_family()) else None,
            "aliases": hosted.entry.aliases,
            "state": hosted.state,
        }
        for hosted in models
    ]


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": await _cards(request, list(catalog_of(request)))}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Json:
    if not name:
        return await list_models(request)
    return (await _cards(request, [find_model(request, name)]))[0] | {"id": name}
