"""What an operator can set, for the daemon and for each model."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    DirectoryPath,
    Field,
    FilePath,
    PositiveInt,
    field_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from manymodal.config.port_variable import DEFAULT_PORT, is_service_link
from manymodal.config.setting_values import (
    DtypeName,
    EngineName,
    HubName,
    KvCacheDtype,
    LogFormat,
    ModelImpl,
    Quantization,
)
from manymodal.config.units import Seconds, Size, Tokens
from manymodal.core.model_name import expanded, found_in
from manymodal.core.sampling_fields import SamplingFields

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith("[") else [item.strip() for item in value.split(",")]


def _expanded(path: Any) -> Any:
    return expanded(path) if isinstance(path, str | Path) else path


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _not_blank(key: str) -> str:
    if not key.strip():
        raise ValueError("A key must hold more than spaces")
    return key


Key = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_listed)]


class DefaultSampling(SamplingFields):
    """Outranks the checkpoint's defaults, and yields to the request."""

    model_config = ConfigDict(extra="forbid")

    max_tokens: PositiveInt | None = None


class ModelSettings(BaseModel):
    """Set for all models, or in one model's entry."""

    engine: EngineName = "auto"
    model_impl: ModelImpl = "auto"
    device: str = "auto"
    dtype: Annotated[DtypeName, BeforeValidator(lambda x: _DTYPES.get(x, x) if isinstance(x, str) else x)] = "auto"
    quantization: Annotated[Quantization | None, BeforeValidator(lambda x: None if x == "none" else x)] = None
    kernels: str = "auto"
    speculation: bool = True
    tensor_parallel_size: PositiveInt = 1
    enforce_eager: bool = False
    hub: HubName = "huggingface"
    revision: str | None = None
    max_model_len: Tokens = None
    max_num_seqs: PositiveInt = 64
    max_num_queued_reqs: PositiveInt = 1024
    kv_cache_dtype: KvCacheDtype = "auto"
    kv_cache_memory_bytes: Size | None = None
    stall_timeout: Seconds = 600
    idle_timeout: Annotated[Seconds | None, BeforeValidator(lambda x: None if x in ("never", "0", 0) else x)] = None

    # These count only on a cluster.
    replicas: int = Field(1, ge=0)
    max_replicas: PositiveInt | None = None
    gpus: float | None = Field(None, ge=0)
    cpus: float | None = Field(None, gt=0)


class ModelEntry(ModelSettings):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(min_length=1)
    name: str | None = Field(None, min_length=1)
    aliases: Names = []
    pinned: bool = False
    preload: bool = False
    sampling: DefaultSampling = DefaultSampling()
    options: dict[str, Any] = {}
    adapters: dict[Name, Name] = {}  # a folder or a hub id, by the name that requests use
    draft_model: Name | None = None
    tokenizer: Name | None = None  # another folder or hub id
    chat_template: Name | None = None  # a file, or the template itself
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}  # a request's own outrank them
    hf_overrides: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}  # of config.json

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def all_names(self) -> list[str]:
        """Those that requests may use, for it and for its adapters."""
        return [*dict.fromkeys((self.served_name, *self.aliases)), *self.adapters]

    def resolve_paths(self, folder: Path) -> None:
        """Takes from `folder` each of its relative paths that is there. Its names stay as they were typed."""
        if found := found_in(folder, self.model):
            self.name, self.model = self.served_name, found
        self.adapters = {name: found_in(folder, path) or path for name, path in self.adapters.items()}
        for key in ("draft_model", "tokenizer", "chat_template"):
            if (path := getattr(self, key)) and (found := found_in(folder, path)):
                setattr(self, key, found)

    @property
    def fewest_replicas(self) -> int:
        return max(self.replicas, self.pinned)

    @property
    def most_replicas(self) -> int:
        return max(self.replicas, self.max_replicas or 1)


def parse_entry(text: str) -> dict[str, Any]:
    """[NAME=]MODEL. A path's own name may hold an equals sign."""
    name, equals, model = text.partition("=")
    return {"name": name, "model": model} if equals and not found_in(Path(), text) else {"model": text}


class Variables(EnvSettingsSource):
    """The MANYMODAL_* variables that the operator has set."""

    def __call__(self) -> dict[str, Any]:
        values = super().__call__()
        if is_service_link(values.get("port", "")):
            del values["port"]
        return values


class Settings(BaseSettings, ModelSettings):
    model_config = SettingsConfigDict(env_prefix="MANYMODAL_", env_ignore_empty=True, extra="forbid")

    models: list[ModelEntry] = []
    model_options: dict[str, Any] = {}
    memory_budget: Size | None = None
    max_loaded_models: PositiveInt | None = None
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    require_gpu: bool = False  # the cuda image sets it, since MANYMODAL_DEVICE would beat a file's `device: cpu`
    hf_token: str | None = Field(None, repr=False)
    offline: bool = False

    host: str = "127.0.0.1"
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    api_key: Key | None = Field(None, repr=False)
    admin_key: Key | None = Field(None, repr=False)
    ssl_certfile: Annotated[FilePath | None, BeforeValidator(_expanded)] = None
    ssl_keyfile: Annotated[FilePath | None, BeforeValidator(_expanded)] = None
    allowed_origins: Annotated[Names, NoDecode] = []
    allow_private_media: bool = False
    allowed_local_media_path: Annotated[DirectoryPath | None, BeforeValidator(_expanded)] = None

    request_timeout: Seconds = 3600
    load_timeout: Seconds = 600
    drain_timeout: Seconds = 20
    exit_on_stall: bool = False
    response_store_bytes: Size = 256 << 20
    response_store_file: Annotated[Path | None, BeforeValidator(_expanded)] = None
    log_format: LogFormat = "text"
    enable_log_requests: bool = False

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, Variables(settings_cls)

    @field_validator("models", mode="before")
    @classmethod
    def _read_short_entries(cls, entries: Any) -> Any:
        return [parse_entry(e) if isinstance(e, str) else e for e in entries] if isinstance(entries, list) else entries

    def completed(self, entry: ModelEntry) -> ModelEntry:
        """With the common settings filled in where it has none of its own."""
        common = {key: getattr(self, key) for key in ModelSettings.model_fields.keys() - entry.model_fields_set}
        return entry.model_copy(update=common | {"options": self.model_options | entry.options})

    def needs_gpu(self, entry: ModelEntry) -> bool:
        device = self.completed(entry).device
        return device.startswith("cuda") or (device == "auto" and self.require_gpu)
