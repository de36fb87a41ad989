"""Gathers the settings, and explains what is wrong with them. Flags beat MANYMODAL_* variables, which beat the file."""

import difflib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from manymodal.config.config_file import ConfigFile, Place
from manymodal.config.settings import DefaultSampling, ModelEntry, ModelSettings, Settings, Variables, parse_entry
from manymodal.config.tls import check_certificate
from manymodal.core.errors import LoadError

_OTHER_NAMES = {
    **dict.fromkeys(("context", "context_length", "max_length", "n_ctx"), "max_model_len"),
    **dict.fromkeys(("path", "repo", "id", "source"), "model"),
    **dict.fromkeys(("lora", "loras", "lora_modules"), "adapters"),
    "served_model_name": "name",
    "ttl": "idle_timeout",
    "pin": "pinned",
}
_LEVELS: list[tuple[type[BaseModel], str]] = [
    (Settings, "at the top level"),
    (ModelEntry, "in a model's entry"),
    (DefaultSampling, "under a model's 'sampling:'"),
]
_SHAPES = {
    "list_type": "This must be a list. Put each item on a line of its own, starting with '- '",
    "dict_type": "This must hold keys and values, indented below it",
    "model_type": "This must hold keys and values, indented below it",
    "missing": "This is required: a Hugging Face id or a folder, or a GGUF file",
}


def load_settings(
    flags: Mapping[str, Any], config_file: Path | None = None, entry_flags: Mapping[str, Mapping[str, Any]] = {}
) -> Settings:
    """A flag that is None was not given. `entry_flags` has, by flag, the keys to set in the one model's entry."""
    given = {key: value for key, value in flags.items() if value is not None}
    if "models" in given:
        given["models"] = [parse_entry(text) | {"preload": True} for text in given["models"]]
    file = ConfigFile(config_file) if config_file else None
    try:
        variables = Variables(Settings)()
    except ValueError as error:
        raise LoadError(f"MANYMODAL_MODELS and MANYMODAL_MODEL_OPTIONS must hold JSON: {error}.") from error

    def origin(place: Place) -> str:
        key = str(place[0])
        if key in given:
            return "MODEL" if key == "models" else "--" + key.replace("_", "-")
        in_file = file and key not in variables
        return f"{file.locate(place)}: {_path(place)}" if file and in_file else f"MANYMODAL_{key.upper()}"

    settings = _validated((file.values if file else {}) | variables | given, origin)
    for entry in settings.models:
        entry.model_fields_set.difference_update((variables | given).keys() & ModelSettings.model_fields.keys())
        if file and "models" not in variables | given:
            entry.resolve_paths(file.path.parent)
    for flag, keys in entry_flags.items():
        _set_in_the_one_entry(settings, flag, keys)
    _check_models(settings, origin)
    check_certificate(settings.ssl_certfile, settings.ssl_keyfile)
    return settings


def _set_in_the_one_entry(settings: Settings, flag: str, keys: Mapping[str, Any]) -> None:
    if (count := len(settings.models)) > 1:
        fix = f"Name them in a config file, and put '{next(iter(keys))}:' in that model's entry"
        raise LoadError(f"{flag} is for one model, but {count} are served. {fix}.")
    for index, entry in enumerate(settings.models):
        own = entry.model_dump(exclude_unset=True)
        merged = {key: own.get(key, {}) | value if isinstance(value, dict) else value for key, value in keys.items()}
        try:
            settings.models[index] = ModelEntry(**own | merged)
        except ValidationError as error:
            fault = error.errors()[0]
            fault["loc"] = ("models", index, *fault["loc"])
            raise LoadError(f"{flag}: {fault['loc'][-1]}: {_explain(fault)}") from error


def settings_from_values(values: Mapping[str, Any]) -> Settings:
    """From a program's own keys and values, which beat the variables."""
    settings = _validated(values, _path)
    _check_models(settings, _path)
    return settings


def spelled_as_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """As in the file, a key may be written with hyphens."""
    return {key.replace("-", "_"): value for key, value in values.items()}


def entry_from_values(values: Mapping[str, Any]) -> ModelEntry:
    """As in the file, a key that is null was not given."""
    try:
        return ModelEntry.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        fault = _first_fault(error)
        key, fault["loc"] = _path(fault["loc"]), ("models", 0, *fault["loc"])
        raise LoadError(f"{key[:200]}: {_explain(fault)}") from error


def _first_fault(error: ValidationError) -> ErrorDetails:
    return min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")  # a misspelling comes first


def _path(place: Place) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)[1:]


def _validated(values: Mapping[str, Any], origin: Callable[[Place], str]) -> Settings:
    if unknown := sorted(values.keys() - Settings.model_fields.keys()):  # pydantic would obey one like _env_file
        raise LoadError(f"{origin((unknown[0],))}: {_unknown_key((unknown[0],))}")
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = _first_fault(error)
        raise LoadError(f"{origin(fault['loc'])}: {_explain(fault)}") from error


def _unknown_key(place: Place) -> str:
    key, kind = str(place[-1]).lower(), _LEVELS[min(max(len(place) - 2, 0), 2)][0]
    if key not in kind.model_fields:
        for other, where in _LEVELS:
            if key in other.model_fields:
                return f"This key belongs {where}."
    similar = difflib.get_close_matches(_OTHER_NAMES.get(key, key), kind.model_fields, n=1)
    hint = f"Did you mean '{similar[0]}'?" if similar else f"The keys here are {', '.join(kind.model_fields)}."
    return f"There is no such key. {hint}"


def _explain(fault: ErrorDetails) -> str:
    if fault["type"] == "extra_forbidden":
        return _unknown_key(fault["loc"])
    reason = _SHAPES.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
    is_shown = isinstance(fault["input"], str) and not str(fault["loc"][0]).endswith(("_key", "_token"))
    return f"{reason}, not '{fault['input'][:80]}'." if is_shown and fault["type"] not in _SHAPES else f"{reason}."


def _check_models(settings: Settings, origin: Callable[[Place], str]) -> None:
    if not settings.models:
        raise LoadError("Name a model to serve, such as: manymodal serve HuggingFaceTB/SmolLM2-360M-Instruct")
    names: Counter[str] = Counter()
    for index, entry in enumerate(settings.models):
        names.update(entry.all_names)
        if repeated := [name for name in entry.all_names if names[name] > 1]:
            fix = "Give one another name, with NAME=MODEL or 'name:'"
            raise LoadError(f"{origin(('models', index))}: Two models are both named '{repeated[0]}'. {fix}.")
    check_pinned(settings, origin)


def check_pinned(settings: Settings, origin: Callable[[Place], str] = _path) -> None:
    pinned, most = sum(entry.pinned for entry in settings.models), settings.max_loaded_models
    if most and (needed := pinned + (pinned < len(settings.models))) > most:
        reason = f"{pinned} of the {len(settings.models)} models are pinned, so at least {needed} must fit at once"
        raise LoadError(f"{origin(('max_loaded_models',))}: {reason}. Raise it, or pin fewer.")
