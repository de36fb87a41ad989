"""A checkpoint's generation settings, checked at the load so that none can fail a request."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError

_FILE = "generation_config.json"
# Old versions of transformers wrote their own defaults into config.json, where they say nothing of the model.
_OLD_DEFAULTS = {"do_sample": False, "top_k": 50}


class _Settings(BaseModel):
    """Numbers are read leniently: 20.0 and "20" are 20."""

    model_config = ConfigDict(allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-100, le=100)
    frequency_penalty: float | None = Field(None, ge=-100, le=100)
    max_new_tokens: int | None = None
    max_window_size: int | None = Field(None, ge=0)  # Qwen-1's
    eos_token_id: list[int | None] | None = None

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value if value is None or isinstance(value, list) else [value]


def read_generation_config(checkpoint: Checkpoint, text_config: Any) -> dict[str, Any]:
    """As in transformers, config.json has them where there is no generation_config.json."""
    name, stated = _FILE, checkpoint.read_json(_FILE)
    if not (checkpoint.folder / _FILE).is_file():
        name, known = "config.json", checkpoint.config.keys() & _Settings.model_fields.keys()
        stated = {key: value for key in known if (value := checkpoint.config[key]) != _OLD_DEFAULTS.get(key)}
    stated = {"eos_token_id": getattr(text_config, "eos_token_id", None)} | stated
    try:
        return stated | _Settings.model_validate(stated).model_dump(exclude_unset=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        raise LoadError(f"{checkpoint.folder / name} sets {key} to {stated[key]!r:.80}. {fault['msg']}.") from None
