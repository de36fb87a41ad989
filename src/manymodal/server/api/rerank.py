"""Reranking and scoring."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from manymodal.dialects.rerank import RerankBody, RerankReply, ScoreBody, ScoreReply
from manymodal.server.api.shared import find_model, generation
from manymodal.server.bodies import documented, in_proportion, read_body

router = APIRouter()


@router.post("/rerank", openapi_extra=documented(RerankBody))
@router.post("/v1/rerank", openapi_extra=documented(RerankBody))
@router.post("/v2/rerank", openapi_extra=documented(RerankBody))
async def rerank(request: Request) -> Response:
    body = await read_body(request, RerankBody)
    hosted, version = find_model(request, body.model), 2 if request.url.path.endswith("/v2/rerank") else 1
    translated = await in_proportion(request, body.translate)
    reply = RerankReply(body, translated, body.model or hosted.name, version)
    return generation(request, hosted, [translated], reply, stream=False)


@router.post("/score", openapi_extra=documented(ScoreBody))
@router.post("/v1/score", openapi_extra=documented(ScoreBody))
async def score(request: Request) -> Response:
    body = await read_body(request, ScoreBody)
    hosted = find_model(request, body.model)
    translated = await in_proportion(request, body.translate)
    return generation(request, hosted, [translated], ScoreReply(body.model or hosted.name), stream=False)
