"""The four APIs that generate text: chat, completions, Responses and Messages."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import Response

from manymodal.core.errors import ContextLengthExceeded
from manymodal.dialects.chat_reply import ChatReply
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody, CompletionReply
from manymodal.dialects.messages.reply import MessagesReply
from manymodal.dialects.messages.request import CountTokensBody, MessagesBody
from manymodal.dialects.reply import Json
from manymodal.dialects.responses.reply import ResponsesReply
from manymodal.dialects.responses.request import ResponsesBody
from manymodal.dialects.responses.store import ResponseStore
from manymodal.server.api.shared import catalog_of, find_model, generation
from manymodal.server.bodies import documented, in_proportion, read_body
from manymodal.server.departure import while_connected
from manymodal.server.generation import GenerationResponse
from manymodal.serving.pipeline import prepare

router = APIRouter()


def _store_of(request: Request) -> ResponseStore:
    return request.app.state.responses


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    hosted = find_model(request, body.model)
    requests = await in_proportion(request, body.translate)
    return generation(request, hosted, requests, ChatReply(body, body.model or hosted.name), stream=body.stream)


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    hosted = find_model(request, body.model)
    requests = await in_proportion(request, body.translate)
    return generation(request, hosted, requests, CompletionReply(body, body.model or hosted.name), stream=body.stream)


@router.post("/v1/responses", openapi_extra=documented(ResponsesBody))
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponsesBody)
    hosted, store = find_model(request, body.model), _store_of(request)
    if body.previous_response_id or any(item.is_reference for item in body.input):
        with hosted.admit():  # this work is large even if the body is small
            body.input = await store.resolved(body.input)
            earlier = await store.conversation(body.previous_response_id) if body.previous_response_id else []
            exchange = await asyncio.to_thread(body.translate, earlier)
    else:
        exchange = await in_proportion(request, lambda: body.translate([]))
    reply = ResponsesReply(body, exchange, body.model or hosted.name)

    async def keep() -> None:
        if body.store and not await store.put(reply.whole(), exchange.conversation):
            reply.mark_unstored()

    catalog, requests = catalog_of(request), [exchange.request]
    return GenerationResponse(catalog, hosted, requests, reply, stream=body.stream, before_closing=keep)


@router.get("/v1/responses/{response_id}")
async def retrieve_response(request: Request, response_id: str) -> Response:
    return Response(await _store_of(request).get(response_id), media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Json:
    await _store_of(request).delete(response_id)
    return {"id": response_id, "object": "response", "deleted": True}


@router.post("/v1/messages", openapi_extra=documented(MessagesBody))
async def create_message(request: Request) -> Response:
    body = await read_body(request, MessagesBody)
    hosted = find_model(request, body.model)
    translated = await in_proportion(request, body.translate)
    return generation(request, hosted, [translated], MessagesReply(body, body.model or hosted.name), stream=body.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountTokensBody))
async def count_tokens(request: Request) -> Json:
    body = await read_body(request, CountTokensBody)
    with (hosted := find_model(request, body.model)).admit():
        family = await catalog_of(request).family_that_does(hosted, "chat")
        try:
            counted = await in_proportion(request, body.translate)
            ((prompt, _),) = await while_connected(request.receive, prepare(family, [counted]))
        except ContextLengthExceeded as error:
            if error.exact:  # a client counts in order to find this out
                return {"input_tokens": error.tokens}
            raise
    return {"input_tokens": len(prompt.token_ids)}
