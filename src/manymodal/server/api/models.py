"""What is served here. Nothing is loaded to find out."""

from collections.abc import Sequence

from fastapi import APIRouter, Request

from manymodal.dialects.reply import Json
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.serving.hosted import Hosted

router = APIRouter()


def _card(hosted: Hosted) -> Json:
    base, download = hosted.base, hosted.download
    return {
        "id": hosted.name,
        "object": "model",
        "created": hosted.created,
        "owned_by": "manymodal",
        "parent": None if hosted is base else base.name,
        "max_model_len": known.context_length if (known := base.known_description()) else None,
        "input_modalities": list(known.input_kinds) if known else None,
        "task": known.tasks[0] if known else None,
        "chats_about_text": family.chats_about_text if (family := base.known_family()) else None,
        "aliases": base.entry.aliases if hosted is base else [],
        "state": "downloading" if download else hosted.state,
    } | ({"download": download._asdict()} if download else {})


async def _cards(request: Request, listed: Sequence[Hosted]) -> list[Json]:
    await catalog_of(request).describe({hosted.base for hosted in listed})
    return [_card(hosted) for hosted in listed]


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": await _cards(request, catalog_of(request).served)}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Json:
    if not name:
        return await list_models(request)
    return (await _cards(request, [find_model(request, name)]))[0] | {"id": name}
