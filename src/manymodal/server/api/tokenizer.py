"""A model's tokenizer, under vLLM's routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from manymodal.dialects.reply import Json
from manymodal.dialects.tokenize import DetokenizeBody, TokenizeBody
from manymodal.families.base import AnyFamily
from manymodal.families.defaults import check_token_ids
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.server.bodies import documented, in_proportion, read_body

router = APIRouter()


@contextlib.asynccontextmanager
async def _family(request: Request, name: str | None) -> AsyncIterator[AnyFamily]:
    """No weights are loaded. lm-evaluation-harness names no model on the tokenizer routes."""
    hosted = find_model(request, name or catalog_of(request).default.name)
    with hosted.admit():
        yield await hosted.family()


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, TokenizeBody)
    async with _family(request, body.model) as family:
        encode = family.tokenizer.encode
        tokens = await asyncio.to_thread(encode, body.prompt, add_special_tokens=body.add_special_tokens)
    return JSONResponse({"tokens": tokens})


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Json:
    body = await read_body(request, DetokenizeBody)
    async with _family(request, body.model) as family:
        await in_proportion(request, lambda: check_token_ids(body.tokens, family.vocabulary, "tokens"))
        text, _ = await asyncio.to_thread(family.tokenizer.decode, body.tokens)
    return {"prompt": text}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    async with _family(request, model) as family:
        return {
            "eos_token": family.tokenizer.pretrained.eos_token,
            "bos_token": family.tokenizer.pretrained.bos_token,
            "chat_template": family.template.source if family.template else None,
        }
