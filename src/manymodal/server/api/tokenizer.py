"""A model's tokenizer, under vLLM's routes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from manymodal.core.errors import InvalidRequest
from manymodal.core.reply_size import DETOKENIZED_BYTES
from manymodal.core.tasks import Task
from manymodal.dialects.reply import Json
from manymodal.dialects.tokenize import DetokenizeBody, TokenizeBody
from manymodal.families.base import AnyFamily
from manymodal.families.defaults import check_token_ids
from manymodal.server.api.long_text import encode_long
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.server.bodies import documented, in_proportion, read_body
from manymodal.server.departure import while_connected
from manymodal.server.notice_headers import notice_headers
from manymodal.serving.pipeline import notices_of, prepare
from manymodal.tokenizing.stretches import STRETCH_CHARACTERS

router = APIRouter()

_LONG_TEXTS = ThreadPoolExecutor(1, "long /tokenize")  # so that their waiting holds none of the shared threads


@contextlib.asynccontextmanager
async def _family(request: Request, name: str | None, task: Task | None = None) -> AsyncIterator[AnyFamily]:
    """No weights are loaded. lm-evaluation-harness names no model on the tokenizer routes."""
    hosted = find_model(request, name or catalog_of(request).default.name)
    with hosted.admit():
        yield await (catalog_of(request).family_that_does(hosted, task) if task else hosted.family())


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, TokenizeBody)
    chat, headers = await in_proportion(request, body.as_chat), {}
    async with _family(request, body.model, chat.task if chat else None) as family:
        if chat:
            ((prompt, _), *_) = choices = await while_connected(request.receive, prepare(family, [chat]))
            tokens, headers = list(prompt.token_ids), notice_headers(notices_of(choices), prompt.dropped_turns)
        else:
            work = _encoded(family, body.prompt or "", body.add_special_tokens is not False)
            tokens = await while_connected(request.receive, work)
        reply: Json = {"count": len(tokens), "max_model_len": family.context_length, "tokens": tokens}
        if body.return_token_strs:
            reply["token_strs"] = await asyncio.to_thread(_spellings, family, tokens)
    return JSONResponse(reply, headers=headers)


async def _encoded(family: AnyFamily, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) <= STRETCH_CHARACTERS:
        return await asyncio.to_thread(family.tokenizer.encode, text, add_special_tokens=add_special_tokens)
    work = partial(encode_long, text, family.tokenizer, add_special_tokens=add_special_tokens)
    return await asyncio.get_running_loop().run_in_executor(_LONG_TEXTS, work)


def _spellings(family: AnyFamily, tokens: list[int]) -> list[str]:
    distinct = list(set(tokens))
    spelled = dict(zip(distinct, family.tokenizer.pretrained.convert_ids_to_tokens(distinct), strict=True))
    return [spelled[token_id] for token_id in tokens]


def _text(family: AnyFamily, tokens: list[int]) -> str:
    check_token_ids(tokens, family.vocabulary, "tokens")
    if (size := sum(len(family.tokenizer.piece(token_id)) for token_id in tokens)) > DETOKENIZED_BYTES:
        reason = f"These tokens spell {size:,} bytes; the limit is {DETOKENIZED_BYTES:,}. Send them in parts."
        raise InvalidRequest(reason, "tokens")
    return family.tokenizer.text_of(tokens)


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Json:
    body = await read_body(request, DetokenizeBody)
    async with _family(request, body.model) as family:
        return {"prompt": await asyncio.to_thread(_text, family, body.tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    async with _family(request, model) as family:
        return {
            "eos_token": family.tokenizer.pretrained.eos_token,
            "bos_token": family.tokenizer.pretrained.bos_token,
            "chat_template": family.template.source if family.template else None,
        }
