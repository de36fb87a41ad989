"""Embeddings."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from manymodal.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from manymodal.server.api.shared import find_model, generation
from manymodal.server.bodies import documented, in_proportion, read_body

router = APIRouter()


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingsBody))
async def embeddings(request: Request) -> Response:
    body = await read_body(request, EmbeddingsBody)
    hosted = find_model(request, body.model)
    translated, reply = await in_proportion(request, body.translate), EmbeddingsReply(body, body.model or hosted.name)
    return generation(request, hosted, [translated], reply, stream=False)
