"""Finds a checkpoint on disk, or downloads just the files that serving it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError

_CONFIG_FILES = ["*config.json", "modules.json"]
_DESCRIPTION_FILES = [
    *_CONFIG_FILES,
    "config_sentence_transformers.json",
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
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUBFOLDERS = "*/*"  # they hold exports and training runs


@dataclass(frozen=True)
class Origin:
    model: str
    hub: str = "huggingface"
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    offline: bool = False

    @property
    def folder(self) -> Path | None:
        folder = Path(self.model).expanduser()
        return folder if folder.is_dir() else None

    def locate(self, *, config_only: bool = False) -> Checkpoint:
        """The checkpoint with its config and tokenizer, so that it can be refused before its weights are fetched."""
        if self.folder and self.revision:
            raise LoadError("It is a folder, so it has no revisions. Leave --revision out.")
        checkpoint = Checkpoint(self.folder or self._download(_CONFIG_FILES if config_only else _DESCRIPTION_FILES))
        if (checkpoint.folder / "adapter_config.json").is_file():
            raise LoadError(
                "It holds a LoRA adapter (adapter_config.json), and adapters are not applied. Merge it into its base "
                "with PEFT's merge_and_unload, or to serve the base alone, move the adapter's files away."
            )
        if not config_only:
            self._fetch_from_modules(checkpoint, "config.json")
        return checkpoint

    def fetch_weights(self, checkpoint: Checkpoint) -> None:
        for single in _WEIGHT_FILES:
            self._fetch_from_modules(checkpoint, single, unless=_WEIGHT_FILES, kinds=("Dense", "LayerNorm"))
        if not self.folder:
            self._download_weights(checkpoint)
        if not any((checkpoint.folder / name).is_file() for name in checkpoint.stored_weight_files()):
            raise LoadError(f"{checkpoint.folder} has no weights: {checkpoint.weight_files()[0]} is missing.")

    def _download_weights(self, checkpoint: Checkpoint) -> None:
        """In the first format that the hub has."""
        for single in _WEIGHT_FILES:
            if all((checkpoint.folder / name).is_file() for name in checkpoint.weight_files(single)):
                return
            if self._download(checkpoint.weight_files(single)) != checkpoint.folder:
                raise LoadError("It has changed on the hub since its config was read. Restart, or set --revision.")
            if checkpoint.has_safetensors:
                return

    def _fetch_from_modules(
        self, checkpoint: Checkpoint, name: str, unless: Sequence[str] = (), kinds: tuple[str, ...] = ("",)
    ) -> None:
        """A file from the subfolder of each of an embedding model's steps, unless that has one of `unless`."""
        paths = [m["path"] for m in checkpoint.modules if m.get("path") and str(m.get("type")).endswith(kinds)]
        lacking = [path for path in paths if not any((checkpoint.folder / path / file).is_file() for file in unless)]
        if lacking and not self.folder:
            self._download([f"{path}/{name}" for path in lacking], ignored=None)

    def _download(self, patterns: list[str], ignored: str | None = _SUBFOLDERS) -> Path:
        fetch = self._from_modelscope if self.hub == "modelscope" else self._from_hugging_face
        try:
            return Path(fetch(patterns, ignored))
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"{self._explain(error)}.") from error

    def _from_hugging_face(self, patterns: list[str], ignored: str | None) -> str:
        return snapshot_download(
            self.model,
            revision=self.revision,
            token=self.token,
            local_files_only=self.offline,
            allow_patterns=patterns,
            ignore_patterns=ignored,
        )

    def _from_modelscope(self, patterns: list[str], ignored: str | None) -> str:
        try:
            import modelscope
        except ImportError:
            advice = "Install manymodal with its extra, as in: pip install '.[modelscope]'"
            raise LoadError(f"ModelScope's client is not installed. {advice}") from None
        return modelscope.snapshot_download(
            self.model,
            revision=self.revision,
            local_files_only=self.offline,
            allow_patterns=patterns,
            ignore_patterns=ignored,
        )

    def _explain(self, error: Exception) -> str:
        if isinstance(error, HFValidationError):
            return "There is no such folder, and it is not a Hugging Face model id"
        if self.offline or (self.hub == "huggingface" and constants.HF_HUB_OFFLINE):
            return "It is not a folder, nor all in the cache, and offline mode is on. Serve it once with a network"
        if isinstance(error, GatedRepoError):
            return f"It is gated. Accept its terms at huggingface.co/{self.model} and set HF_TOKEN"
        if isinstance(error, RevisionNotFoundError):
            return f"It has no branch, tag or commit named '{self.revision}'"
        if isinstance(error, RepositoryNotFoundError):
            return "There is no such folder or Hugging Face model. Check the spelling, or set HF_TOKEN if it is private"
        return f"It is not a folder, and downloading it failed: {' '.join(str(error).split()).rstrip('.')}"
