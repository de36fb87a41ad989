"""Transcription and translation."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from manymodal.core.speech import SpeechTask
from manymodal.dialects.form import read_form
from manymodal.dialects.speech_reply import SpeechReply
from manymodal.dialects.speech_request import SpeechBody
from manymodal.server.api.shared import find_model, generation
from manymodal.server.bodies import documented, in_proportion, read_bytes
from manymodal.server.records import record_of

router = APIRouter()


async def _speech(request: Request, task: SpeechTask) -> Response:
    raw, content_type = await read_bytes(request), request.headers.get("content-type", "")
    body = await in_proportion(request, lambda: SpeechBody.from_form(read_form(raw, content_type)))
    record_of(request.scope).body = body.model_dump_json(exclude={"file"}, exclude_unset=True).encode()
    hosted, reply = find_model(request, body.model), SpeechReply(body, task)
    return generation(request, hosted, [body.translate(task)], reply, stream=body.stream)


@router.post("/v1/audio/transcriptions", openapi_extra=documented(SpeechBody, "multipart/form-data"))
async def transcriptions(request: Request) -> Response:
    return await _speech(request, "transcription")


@router.post("/v1/audio/translations", openapi_extra=documented(SpeechBody, "multipart/form-data"))
async def translations(request: Request) -> Response:
    return await _speech(request, "translation")
