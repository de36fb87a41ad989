"""Finds a checkpoint on disk, or downloads just the files that serving it needs."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError

_DESCRIPTION_FILES = [
    "*config.json",
    "*.index.json",
    "*tokens*.json",
    "*tokenizer*.json",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
]


def _download(model: str, patterns: list[str]) -> Checkpoint:
    try:
        # Subfolders hold exports and training runs.
        return Checkpoint(Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*")))
    except HFValidationError:
        reason = "There is no such folder, and it is not a Hugging Face model id"
    except GatedRepoError:
        reason = f"It is gated. Accept its terms at huggingface.co/{model} and set HF_TOKEN"
    except RepositoryNotFoundError:
        reason = "There is no such folder or Hugging Face model. Check the spelling, or set HF_TOKEN if it is private"
    except Exception as error:
        reason = f"It is not a folder, and downloading it failed: {' '.join(str(error).split()).rstrip('.')}"
    raise LoadError(f"{reason}.")


def locate(model: str, *, config_only: bool = False) -> Checkpoint:
    """The checkpoint with its config and tokenizer, so that it can be refused before its weights are fetched."""
    folder = Path(model).expanduser()
    return (
        Checkpoint(folder)
        if folder.is_dir()
        else _download(model, ["*config.json"] if config_only else _DESCRIPTION_FILES)
    )


def fetch_weights(model: str, checkpoint: Checkpoint) -> None:
    if Path(model).expanduser().is_dir():
        return
    _download(model, checkpoint.weight_files())
    if not checkpoint.has_safetensors:
        _download(model, checkpoint.weight_files("pytorch_model.bin"))
