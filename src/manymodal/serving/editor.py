"""What an operator can do to a catalog that is serving. Each edit only says what the entries are to be."""

import asyncio
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from manymodal.config.configure import check_pinned, entry_from_values
from manymodal.config.settings import ModelEntry, ModelSettings, Settings
from manymodal.core.errors import Conflict, InvalidRequest, LoadError
from manymodal.serving.catalog import Catalog
from manymodal.serving.changes import Change
from manymodal.serving.hosted import Hosted

log = logging.getLogger(__name__)

Summary = dict[str, list[str]]

_RELOADED_KEYS = {"models", "model_options", *ModelSettings.model_fields}
_SETTLING_SECONDS = 0.3
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def _names(entries: Sequence[ModelEntry]) -> list[str]:
    return [name for entry in entries for name in entry.all_names]


def _with_adapters(entry: ModelEntry, adapters: Mapping[str, str]) -> ModelEntry:
    return entry.model_copy(update={"adapters": dict(adapters)})


def _merged(values: Mapping[str, Any], patch: Mapping[str, Any]) -> dict[str, Any]:
    """As in a JSON merge patch: objects merge, and a null takes its key out."""
    merged = dict(values)
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged


class Editor:
    def __init__(self, catalog: Catalog, read_config: Callable[[], Settings] | None = None) -> None:
        """`read_config` reads the config file again, with the flags and variables over it."""
        self._catalog, self._read_config = catalog, read_config
        self._names_in_file = set(_names(catalog.settings.models))
        self._turn, self._reloading = asyncio.Lock(), asyncio.Lock()

    async def put_model(self, entry: ModelEntry, *, may_replace: bool) -> None:
        name = entry.served_name

        def edit() -> Settings:
            is_replaced = may_replace and any(other.served_name == name for other in self._entries)
            return self._replacing(name, entry) if is_replaced else self._with([*self._entries, entry])

        await self._apply(edit, afresh=entry.all_names)

    async def patch_model(self, name: str, patch: Mapping[str, Any]) -> str:
        """Returns its name afterwards."""

        def patched() -> ModelEntry:
            values = self._entry_named(name).model_dump(exclude_unset=True) | {"name": name}
            return entry_from_values(_merged(values, patch))

        new_name = patched().served_name
        await self._apply(lambda: self._replacing(name, patched()))
        return new_name

    async def put_adapter(self, name: str, path: str, parent: str, *, may_replace: bool) -> None:
        def edit() -> Settings:
            base = self._catalog.find(parent)
            if base is not base.base:
                raise InvalidRequest(f"'{parent}' is itself an adapter, of {base.base.name}.", "parent")
            if not may_replace and name in _names(self._entries):
                raise Conflict(f"The name '{name}' is taken. Choose another, or replace what has it.", "name")
            return self._with(
                [
                    _with_adapters(entry, entry.adapters | {name: path}) if entry.served_name == base.name else entry
                    for entry in self._entries_without_adapter(name)
                ]
            )

        await self._apply(edit, afresh=[name])

    async def remove(self, name: str) -> None:
        """A model, with its adapters, or one adapter."""

        def edit() -> Settings:
            self._find_by_its_own_name(name)
            return self._with([entry for entry in self._entries_without_adapter(name) if entry.served_name != name])

        await self._apply(edit)

    async def reload(self) -> Summary:
        """The file decides about every name that it has or had. What else was added while serving stays."""
        async with self._reloading:
            read = await self._settled_config()
            decided = self._names_in_file | set(_names(read.models))
            common = {key: getattr(read, key) for key in _RELOADED_KEYS}

            def edit() -> Settings:
                added = {
                    entry.served_name: {name: path for name, path in entry.adapters.items() if name not in decided}
                    for entry in self._entries
                }
                own = [_with_adapters(e, e.adapters | added.get(e.served_name, {})) for e in read.models]
                kept = [_with_adapters(e, added[e.served_name]) for e in self._entries if e.served_name not in decided]
                return self._with([*own, *kept], **common)

            summary = await self._apply(edit)
            self._names_in_file = set(_names(read.models))
        held = self._catalog.settings
        fixed = [key for key, value in read if key not in _RELOADED_KEYS and value != getattr(held, key)]
        if fixed:
            log.warning("These settings have changed in the config file, but need a restart: %s.", ", ".join(fixed))
        return summary | {"needs_restart": fixed}

    async def _settled_config(self) -> Settings:
        if not self._read_config:
            raise Conflict("The server was started without --config, so there is no file to reload.")
        first = await asyncio.to_thread(self._read_config)
        await asyncio.sleep(_SETTLING_SECONDS)
        if (await asyncio.to_thread(self._read_config)).model_dump() != first.model_dump():
            raise LoadError("The config file is still being written. Reload again once it is whole.")
        return first

    async def _apply(self, edit: Callable[[], Settings], afresh: Collection[str] = ()) -> Summary:
        return await Change(self._catalog, edit, afresh).apply(self._turn)

    @property
    def _entries(self) -> list[ModelEntry]:
        return self._catalog.settings.models

    def _entries_without_adapter(self, name: str) -> list[ModelEntry]:
        return [_with_adapters(e, {n: path for n, path in e.adapters.items() if n != name}) for e in self._entries]

    def _find_by_its_own_name(self, name: str) -> Hosted:
        if (hosted := self._catalog.find(name)).name != name:
            raise InvalidRequest(f"'{name}' is not a model's own name. Use '{hosted.name}'.", "model")
        return hosted

    def _entry_named(self, name: str) -> ModelEntry:
        if (hosted := self._find_by_its_own_name(name)) is not hosted.base:
            raise InvalidRequest(f"'{name}' is an adapter, which has only a path. Replace it instead.", "model")
        return next(entry for entry in self._entries if entry.served_name == name)

    def _replacing(self, name: str, entry: ModelEntry) -> Settings:
        return self._with([entry if other.served_name == name else other for other in self._entries])

    def _with(self, entries: list[ModelEntry], **common: Any) -> Settings:
        taken, served = set[str](), set(_names(self._entries))
        for name in _names(entries):
            if name not in served and (not name.strip() or _CONTROL.search(name)):  # no route could remove it
                raise InvalidRequest(f"The name {name[:200]!r} is blank, or holds a control character.", "name")
            if name in taken:
                raise Conflict(f"The name '{name}' is taken. Choose another, or replace what has it.", "name")
            taken.add(name)
        check_pinned(settings := self._catalog.settings.model_copy(update=common | {"models": entries}))
        return settings
