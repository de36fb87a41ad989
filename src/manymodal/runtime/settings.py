"""The daemon's settings. Flags beat MANYMODAL_* variables, which beat the config file."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    DirectoryPath,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from manymodal.core.errors import LoadError

EngineName = Literal["auto", "batched", "reference"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]


class ModelEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    options: dict[str, Any] = {}

    @property
    def served_name(self) -> str:
        return self.name or self.model


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MANYMODAL_", env_ignore_empty=True, extra="forbid")

    models: list[ModelEntry] = []
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: str | None = Field(None, min_length=1, repr=False)
    engine: EngineName = "auto"
    device: str = "auto"
    dtype: DtypeName = "auto"
    kernels: str = "auto"
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt = 64
    max_num_queued_reqs: PositiveInt = 1024
    kv_cache_memory_bytes: ByteSize | None = Field(None, gt=0)
    stall_timeout: PositiveFloat = 600
    allow_private_media: bool = False
    allowed_local_media_path: DirectoryPath | None = None
    model_options: dict[str, Any] = {}

    @field_validator("models", mode="before")
    @classmethod
    def _read_short_entries(cls, entries: Any) -> Any:
        return [_parse_entry(e) if isinstance(e, str) else e for e in entries] if isinstance(entries, list) else entries


def _parse_entry(text: str) -> dict[str, str]:
    """[NAME=]MODEL. A folder's own name may hold an equals sign."""
    name, equals, model = text.partition("=")
    return {"name": name, "model": model} if equals and not Path(text).is_dir() else {"model": text}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise LoadError(f"The config file {path} cannot be read: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise LoadError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise LoadError(f"{path} must hold keys and values, such as 'models:'.")
    values = {str(key).replace("-", "_"): value for key, value in (content or {}).items()}
    for key in values.keys() - Settings.model_fields.keys():
        similar = difflib.get_close_matches(key.lower(), Settings.model_fields, n=1)
        raise LoadError(f"{path}: '{key}' is not a setting." + (f" Did you mean '{similar[0]}'?" if similar else ""))
    return {key: value for key, value in values.items() if value is not None}


def load_settings(flags: Mapping[str, Any], config_file: Path | None = None) -> Settings:
    """A flag that is None was not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        variables = EnvSettingsSource(Settings)()
        settings = Settings(**((_read_file(config_file) if config_file else {}) | variables | given))
    except ValidationError as error:
        fault = error.errors()[0]
        key, path = str(fault["loc"][0]), ".".join(map(str, fault["loc"]))
        source = f"MANYMODAL_{key.upper()}" if key in variables else f"{config_file}: {path}"
        raise LoadError(f"{'--' + key.replace('_', '-') if key in given else source}: {fault['msg']}.") from error
    except ValueError as error:
        raise LoadError(f"MANYMODAL_MODELS and MANYMODAL_MODEL_OPTIONS must hold JSON: {error}.") from error
    names = [entry.served_name for entry in settings.models]
    if not names:
        raise LoadError("Name a model to serve, such as: manymodal serve HuggingFaceTB/SmolLM2-360M-Instruct")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LoadError(f"Two models are both named '{repeated[0]}'. Give one a name of its own with NAME=MODEL.")
    return settings
