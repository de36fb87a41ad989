"""The routes that change the catalog, vLLM's two among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse, Response
from pydantic import ConfigDict

from manymodal.config.configure import entry_from_values, spelled_as_settings
from manymodal.config.settings import ModelEntry, Name
from manymodal.core.errors import Conflict, InsufficientMemory, InvalidRequest, LoadError, ModelNotFound
from manymodal.dialects.body import Body
from manymodal.dialects.json_reader import read_json
from manymodal.dialects.reply import Json
from manymodal.server.api.operator import status_of
from manymodal.server.api.shared import catalog_of, find_model
from manymodal.server.auth import require_admin_key
from manymodal.server.bodies import documented, read_body, read_bytes
from manymodal.serving.editor import Editor

router = APIRouter()

_ENTRY_BYTES = 1 << 20


class AdapterBody(Body):
    model_config = ConfigDict(extra="forbid")

    name: Name | None = None
    path: Name
    parent: Name | None = None


class UnloadLoraBody(Body):
    lora_name: Name


class LoadLoraBody(UnloadLoraBody):
    lora_path: Name
    load_inplace: bool = False
    base_model_name: Name | None = None


class BadEntry(InvalidRequest):
    code = "invalid_entry"


async def _editor(request: Request) -> Editor:
    catalog = catalog_of(request)
    if catalog.why_fixed:
        raise Conflict(catalog.why_fixed)
    require_admin_key(request.headers, catalog.settings)
    return request.app.state.editor


Editing = Annotated[Editor, Depends(_editor)]


@contextmanager
def _blaming_the_entry() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        message = f"{error} Nothing has changed."
        raise (InsufficientMemory(message) if isinstance(error, InsufficientMemory) else BadEntry(message)) from None


async def _read_keys(request: Request) -> dict[str, Any]:
    if len(raw := await read_bytes(request)) > _ENTRY_BYTES:
        raise BadEntry(f"An entry may have at most {_ENTRY_BYTES >> 20} MiB.")
    try:
        values = read_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise BadEntry(f"The request body must be a JSON object. Invalid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise BadEntry('The request body must be a JSON object, such as {"model": "org/name"}.')
    return spelled_as_settings(values)


def _one_name(in_path: str, in_body: object) -> str:
    if in_body not in (None, in_path):
        raise BadEntry(f"The URL names '{in_path[:200]}', but the body has another name.", "name")
    return in_path


async def _put_model(request: Request, editor: Editor, values: Json, *, may_replace: bool) -> Json:
    with _blaming_the_entry():
        await editor.put_model(entry := entry_from_values(values), may_replace=may_replace)
    return status_of(find_model(request, entry.served_name))


@router.post("/admin/models", openapi_extra=documented(ModelEntry))
async def add_model(request: Request, editor: Editing) -> Json:
    return await _put_model(request, editor, await _read_keys(request), may_replace=False)


@router.put("/admin/models/{name:path}", openapi_extra=documented(ModelEntry))
async def replace_model(request: Request, editor: Editing, name: str) -> Json:
    values = await _read_keys(request)
    return await _put_model(request, editor, values | {"name": _one_name(name, values.get("name"))}, may_replace=True)


@router.patch("/admin/models/{name:path}")
async def change_model(request: Request, editor: Editing, name: str) -> Json:
    with _blaming_the_entry():
        name = await editor.patch_model(name, await _read_keys(request))
    return status_of(find_model(request, name))


@router.delete("/admin/models/{name:path}")
async def remove_model(editor: Editing, name: str) -> Json:
    with _blaming_the_entry():
        await editor.remove(name)
    return {"id": name, "object": "model", "deleted": True}


async def _parent(request: Request, name: str, named: str | None, field: str) -> str:
    """Unless it is named: the one that the adapter has now, or else the only model that could be."""
    catalog = catalog_of(request)
    if parent := named or next((hosted.name for hosted in catalog if name in hosted.adapters), None):
        return parent
    await catalog.describe(catalog)
    able = [hosted.name for hosted in catalog if not (known := hosted.known_description()) or "chat" in known.tasks]
    if len(able) != 1:
        choice = f"Choose one of: {', '.join(able)}." if able else "No model here generates text."
        raise InvalidRequest(f"'{field}' must name the adapter's base. {choice}", field)
    return able[0]


async def _put_adapter(request: Request, editor: Editor, name: str, body: AdapterBody, *, may_replace: bool) -> Json:
    parent = await _parent(request, name, body.parent or body.model, "parent")
    with _blaming_the_entry():
        await editor.put_adapter(name, body.path, parent, may_replace=may_replace)
    return status_of(find_model(request, name))


@router.post("/admin/adapters", openapi_extra=documented(AdapterBody))
async def add_adapter(request: Request, editor: Editing) -> Json:
    if not (body := await read_body(request, AdapterBody)).name:
        raise InvalidRequest("name: Field required.", "name")
    return await _put_adapter(request, editor, body.name, body, may_replace=False)


@router.put("/admin/adapters/{name:path}", openapi_extra=documented(AdapterBody))
async def replace_adapter(request: Request, editor: Editing, name: str) -> Json:
    body = await read_body(request, AdapterBody)
    if not name:
        raise InvalidRequest("The URL must end with the adapter's name.", "name")
    return await _put_adapter(request, editor, _one_name(name, body.name), body, may_replace=True)


@router.delete("/admin/adapters/{name:path}")
async def remove_adapter(request: Request, editor: Editing, name: str) -> Json:
    if not any(name in hosted.adapters for hosted in catalog_of(request)):
        raise ModelNotFound(f"No adapter is named '{name[:200]}'.", "name")
    return await remove_model(editor, name)


@router.post("/admin/reload")
async def reload_config(editor: Editing) -> Json:
    with _blaming_the_entry():
        return await editor.reload()


@router.post("/v1/load_lora_adapter", openapi_extra=documented(LoadLoraBody))
async def load_lora_adapter(request: Request, editor: Editing) -> Response:
    body = await read_body(request, LoadLoraBody)
    name = body.lora_name
    if not body.load_inplace and any(name in hosted.adapters for hosted in catalog_of(request)):
        raise InvalidRequest(f"The adapter '{name}' has already been loaded. load_inplace replaces it.", "lora_name")
    parent = await _parent(request, name, body.base_model_name or body.model, "base_model_name")
    with _blaming_the_entry():
        await editor.put_adapter(name, body.lora_path, parent, may_replace=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@router.post("/v1/unload_lora_adapter", openapi_extra=documented(UnloadLoraBody))
async def unload_lora_adapter(request: Request, editor: Editing) -> Response:
    name = (await read_body(request, UnloadLoraBody)).lora_name
    await remove_adapter(request, editor, name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
