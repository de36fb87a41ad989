"""The routes."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from manymodal.core.errors import ContextLengthExceeded, EngineUnavailable
from manymodal.dialects.chat_reply import ChatReply
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody, CompletionReply
from manymodal.dialects.messages.reply import MessagesReply
from manymodal.dialects.messages.request import CountTokensBody, MessagesBody
from manymodal.dialects.reply import Json
from manymodal.dialects.responses.reply import ResponsesReply
from manymodal.dialects.responses.request import ResponsesBody
from manymodal.dialects.tokenize import DetokenizeBody, TokenizeBody
from manymodal.families.defaults import check_token_ids
from manymodal.runtime.catalog import Catalog
from manymodal.runtime.served import ServedModel
from manymodal.server.bodies import documented, read_body
from manymodal.server.generation import GenerationResponse

router = APIRouter()


def _catalog(request: Request) -> Catalog:
    return request.app.state.catalog


def _named_or_default(request: Request, name: str | None) -> ServedModel:
    """lm-evaluation-harness names no model on the tokenizer routes."""
    return _catalog(request).find(name) if name else _catalog(request).default


def _card(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "manymodal",
        "max_model_len": model.family.context_length,
        "input_modalities": list(model.family.input_kinds),
    }


@router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    model = _catalog(request).find(body.model)
    return GenerationResponse(model, body.translate(), ChatReply(body, model.name), stream=body.stream)


@router.post("/v1/completions", openapi_extra=documented(CompletionBody))
async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    model = _catalog(request).find(body.model)
    return GenerationResponse(model, body.translate(), CompletionReply(body, model.name), stream=body.stream)


@router.post("/v1/responses", openapi_extra=documented(ResponsesBody))
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponsesBody)
    model, store = _catalog(request).find(body.model), request.app.state.responses
    exchange = body.translate(*body.recall(store))
    reply = ResponsesReply(body, exchange, model.name, store)
    return GenerationResponse(model, [exchange.request], reply, stream=body.stream)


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
    model = _catalog(request).find(body.model)
    return GenerationResponse(model, [body.translate()], MessagesReply(body, model.name), stream=body.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountTokensBody))
async def count_tokens(request: Request) -> Json:
    body = await read_body(request, CountTokensBody)
    try:
        ((prompt, _),) = await _catalog(request).find(body.model).prepare([body.translate()])
    except ContextLengthExceeded as error:
        if error.exact:  # a client counts in order to find this out
            return {"input_tokens": error.tokens}
        raise
    return {"input_tokens": len(prompt.token_ids)}


@router.get("/v1/models")
async def list_models(request: Request) -> Json:
    return {"object": "list", "data": [_card(model) for model in _catalog(request)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Json:
    return _card(_catalog(request).find(name)) if name else await list_models(request)


@router.get("/health")
async def health(request: Request) -> Json:
    for model in _catalog(request):
        if fault := model.engine.fault():
            raise EngineUnavailable(f"{model.name}: {fault}")
    return {"status": "ok"}


@router.post("/tokenize", openapi_extra=documented(TokenizeBody))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, TokenizeBody)
    tokenizer = _named_or_default(request, body.model).family.tokenizer
    tokens = await asyncio.to_thread(tokenizer.encode, body.prompt, add_special_tokens=body.add_special_tokens)
    return JSONResponse({"tokens": tokens})


@router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
async def detokenize(request: Request) -> Json:
    body = await read_body(request, DetokenizeBody)
    family = _named_or_default(request, body.model).family
    check_token_ids(body.tokens, family.vocabulary, "tokens")
    text, _ = await asyncio.to_thread(family.tokenizer.decode, body.tokens)
    return {"prompt": text}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> Json:
    family = _named_or_default(request, model).family
    return {
        "eos_token": family.tokenizer.pretrained.eos_token,
        "bos_token": family.tokenizer.pretrained.bos_token,
        "chat_template": family.template.source if family.template else None,
    }
