"""The routes that clients use."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import cast

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from manymodal.core import request as core
from manymodal.core.errors import ContextLengthExceeded
from manymodal.core.speech import SpeechJob
from manymodal.dialects.chat_reply import ChatReply
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody, CompletionReply
from manymodal.dialects.embeddings import EmbeddingsBody, EmbeddingsReply
from manymodal.dialects.form import read_form
from manymodal.dialects.generation import SamplingBody
from manymodal.dialects.messages.reply import MessagesReply
from manymodal.dialects.messages.request import CountTokensBody, MessagesBody
from manymodal.dialects.reply import Json, Reply
from manymodal.dialects.responses.reply import ResponsesReply
from manymodal.dialects.responses.request import ResponsesBody
from manymodal.dialects.speech_reply import SpeechReply
from manymodal.dialects.speech_request import SpeechBody
from manymodal.dialects.tokenize import DetokenizeBody, TokenizeBody
from manymodal.families.base import Family
from manymodal.families.defaults import check_token_ids
from manymodal.families.specialist import AnyFamily
from manymodal.runtime.catalog import Catalog
from manymodal.runtime.served import prepare
from manymodal.runtime.slot import Slot
from manymodal.server.bodies import documented, in_proportion, read_body, read_bytes
from manymodal.server.generation import GenerationResponse
from manymodal.server.records import record_of

router = APIRouter()


def catalog_of(request: Request) -> Catalog:
    return request.app.state.catalog


def find_slot(request: Request, name: str | None) -> Slot:
    slot = catalog_of(request).find(name)
    record_of(request.scope).model = slot.name
    return slot


def _generation(
    request: Request, body: SamplingBody, slot: Slot, requests: Sequence[core.Request], reply: Reply
) -> Response:
    return GenerationResponse(catalog_of(request), slot, requests, reply, stream=body.stream)


@contextlib.asynccontextmanager
async def _family(request: Request, name: str | None) -> AsyncIterator[AnyFamily]:
    """No weights are loaded. lm-evaluation-harness names no model on the tokenizer routes."""
    slot = find_slot(request, name or catalog_of(request).default.name)
    with slot.admit():
        yield await slot.family()


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    slot = find_slot(request, body.model)
    requests = await in_proportion(request, body.translate)
    return _generation(request, body, slot, requests, ChatReply(body, body.model or slot.name))


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    slot = find_slot(request, body.model)
    return _generation(request, body, slot, body.translate(), CompletionReply(body, body.model or slot.name))


@router.post("/v1/responses", openapi_extra=documented(ResponsesBody))
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponsesBody)
    slot, store = find_slot(request, body.model), request.app.state.responses
    earlier = body.recall(store)
    exchange = await in_proportion(request, lambda: body.translate(*earlier))
    reply = ResponsesReply(body, exchange, body.model or slot.name, store)
    return _generation(request, body, slot, [exchange.request], reply)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str) -> Response:
    return JSONResponse(request.app.state.responses.get(response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Json:
    request.app.state.responses.delete(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@router.post("/v1/messages", openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    body = await read_body(request, MessagesBody)
    slot = find_slot(request, body.model)
    translated = await in_proportion(request, body.translate)
    return _generation(request, body, slot, [translated], MessagesReply(body, body.model or slot.name))


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountTokensBody))
async def count_tokens(request: Request) -> Json:
    body = await read_body(request, CountTokensBody)
    with (slot := find_slot(request, body.model)).admit():
        family = cast(Family, await catalog_of(request).family_that_does(slot, "chat"))
        try:
            ((prompt, _),) = await prepare(family, [await in_proportion(request, body.translate)])
        except ContextLengthExceeded as error:
            if error.exact:  # a client counts in order to find this out
                return {"input_tokens": error.tokens}
            raise
    return {"input_tokens": len(prompt.token_ids)}


async def _speech(request: Request, job: SpeechJob) -> Response:
    raw, content_type = await read_bytes(request), request.headers.get("content-type", "")
    body = await in_proportion(request, lambda: SpeechBody.from_form(read_form(raw, content_type)))
    record_of(request.scope).body = body.model_dump_json(exclude={"file"}, exclude_unset=True).encode()
    slot, reply = find_slot(request, body.model), SpeechReply(body, translation=job == "translation")
    return GenerationResponse(catalog_of(request), slot, [body.translate(job)], reply, stream=body.stream)


@router.post("/v1/audio/transcriptions", openapi_extra=documented(SpeechBody, "multipart/form-data"))
async def transcriptions(request: Request) -> Response:
    return await _speech(request, "transcription")


@router.post("/v1/audio/translations", openapi_extra=documented(SpeechBody, "multipart/form-data"))
async def translations(request: Request) -> Response:
    return await _speech(request, "translation")


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingsBody))
async def embeddings(request: Request) -> Response:
    body = await read_body(request, EmbeddingsBody)
    slot = find_slot(request, body.model)
    translated, reply = await in_proportion(request, body.translate), EmbeddingsReply(body, body.model or slot.name)
    return GenerationResponse(catalog_of(request), slot, [translated], reply, stream=False)


async def _cards(request: Request, slots: Sequence[Slot]) -> list[Json]:
    await catalog_of(request).describe(slots)
    return [
        {
            "id": slot.name,
            "object": "model",
            "created": slot.created,
            "owned_by": "manymodal",
            "max_model_len": known.context_length if (known := slot.known_description()) else None,
            "input_modalities": list(known.input_kinds) if known else None,
            "task": known.jobs[0] if known else None,
            "aliases": slot.entry.aliases,
            "state": slot.state,
        }
        for slot in slots
    ]


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": await _cards(request, list(catalog_of(request)))}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Json:
    if not name:
        return await list_models(request)
    return (await _cards(request, [find_slot(request, name)]))[0] | {"id": name}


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
        check_token_ids(body.tokens, family.vocabulary, "tokens")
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
