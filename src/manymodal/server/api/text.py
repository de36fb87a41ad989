"""The four APIs that generate text: chat, completions, Responses and Messages."""

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from manymodal.core.errors import ContextLengthExceeded
from manymodal.dialects.chat_reply import ChatReply
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody, CompletionReply
from manymodal.dialects.messages.reply import MessagesReply
from manymodal.dialects.messages.request import CountTokensBody, MessagesBody
from manymodal.dialects.reply import Json
from manymodal.dialects.responses.reply import ResponsesReply
from manymodal.dialects.responses.request import ResponsesBody
from manymodal.server.api.shared import catalog_of, find_model, generation
from manymodal.server.bodies import documented, in_proportion, read_body
from manymodal.serving.pipeline import prepare

router = APIRouter()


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
    hosted, store = find_model(request, body.model), request.app.state.responses
    earlier = body.recall(store)
    exchange = await in_proportion(request, lambda: body.translate(*earlier))
    reply = ResponsesReply(body, exchange, body.model or hosted.name, store)
    return generation(request, hosted, [exchange.request], reply, stream=body.stream)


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
    hosted = find_model(request, body.model)
    translated = await in_proportion(request, body.translate)
    return generation(request, hosted, [translated], MessagesReply(body, body.model or hosted.name), stream=body.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountTokensBody))
async def count_tokens(request: Request) -> Json:
    body = await read_body(request, CountTokensBody)
    with (hosted := find_model(request, body.model)).admit():
        family = await catalog_of(request).family_that_does(hosted, "chat")
        try:
            ((prompt, _),) = await prepare(family, [await in_proportion(request, body.translate)])
        except ContextLengthExceeded as error:
            if error.exact:  # a client counts in order to find this out
                return {"input_tokens": error.tokens}
            raise
    return {"input_tokens": len(prompt.token_ids)}
