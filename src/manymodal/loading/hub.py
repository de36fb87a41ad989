"""Finds a checkpoint on disk, or downloads just the files that serving it needs."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.core.gguf_model import GgufModel
from manymodal.core.model_name import expanded, split_tag
from manymodal.loading.gguf import origin as gguf_origin
from manymodal.loading.gguf.file_names import is_gguf, matching, names_in
from manymodal.loading.gguf.origin import NoRange
from manymodal.loading.hub_history import History, is_commit
from manymodal.loading.hub_progress import counted
from manymodal.loading.hub_retries import with_retries

log = logging.getLogger(__name__)

_CONFIG_FILES = ["*config.json", "modules.json", "config_sentence_transformers.json"]
_DESCRIPTION_FILES = [
    *_CONFIG_FILES,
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
_ALWAYS_THERE = "config.json"  # asked for beside what may be absent, since huggingface_hub warns if nothing matches
_NAMED_TEMPLATES = ["additional_chat_templates/*.jinja", _ALWAYS_THERE]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_SUBFOLDERS = "*/*"  # they hold exports and training runs


class DownloadFailed(LoadError):
    """The cache may still do."""


def _is_weight_file(name: str) -> bool:
    return bool(re.fullmatch(r"[^/]*\.safetensors|pytorch_model[^/]*\.bin", name))


def _has_weights(folder: Path) -> bool:
    return any(_is_weight_file(path.name) for path in folder.glob("*"))


def _modelscope() -> Any:
    try:
        import modelscope
    except ImportError:
        advice = "Install manymodal with its extra, as in: pip install '.[modelscope]'"
        raise LoadError(f"ModelScope's client is not installed. {advice}") from None
    return modelscope


@dataclass(frozen=True)
class Origin:
    model: str
    hub: str = "huggingface"
    revision: str | None = None
    token: str | None = field(default=None, repr=False)
    offline: bool = False

    @property
    def folder(self) -> Path | None:
        return self._path if self._path.is_dir() else None

    def local_files(self) -> list[Path]:
        """Those on which a model on disk may depend."""
        if self.folder:
            return [*self.folder.iterdir(), *(self.folder / name for name in names_in(self.folder))]
        beside = names_in(self._path.parent, nested=False) if self._path.is_file() else None
        return [] if beside is None else [self._path, *(self._path.parent / name for name in beside)]

    def locate(self, *, config_only: bool = False) -> Checkpoint:
        """The checkpoint with its config and tokenizer, so that it can be refused before its weights are fetched."""
        if self._path.exists() and self.revision:
            raise LoadError(
                f"It is a {'folder' if self.folder else 'file'}, so it has no revisions. Leave --revision out."
            )
        if not self._path.exists() and self._is_cut_off() and (cached := self.whole_in_cache()):
            return cached
        try:
            return self._locate(config_only=config_only)
        except DownloadFailed:
            if cached := self.whole_in_cache():
                return cached
            raise

    def whole_in_cache(self) -> Checkpoint | None:
        """The newest copy of this revision that lacks nothing. It stands in for a hub that cannot be used."""
        commits = self._cached_commits()
        for revision in commits if self.hub == "huggingface" else [self.revision]:
            with suppress(LoadError):
                origin = replace(self, revision=revision, offline=True)
                origin.fetch_weights(checkpoint := origin._locate(config_only=False))
                if checkpoint.gguf or all((checkpoint.folder / n).is_file() for n in checkpoint.stored_weight_files()):
                    if not self._is_offline or (commits and revision != commits[0]):
                        at = f", at {revision}" if revision else ""
                        log.warning("%s cannot be brought up to date. Its cached copy is used%s.", self.model, at)
                    return checkpoint
        return None

    def _locate(self, *, config_only: bool) -> Checkpoint:
        if gguf := self._find_gguf(may_download=not config_only):
            from manymodal.loading.gguf.checkpoint import checkpoint_of  # late, since it brings in torch

            return checkpoint_of(gguf)
        checkpoint = Checkpoint(self.folder or self._download(_CONFIG_FILES if config_only else _DESCRIPTION_FILES))
        if not config_only:
            self._at(checkpoint)._fetch_from_modules(checkpoint, "config.json")
            self._at(checkpoint)._fetch_named_templates()
            if not self.folder and checkpoint.read_json("config.json").get("model_type") == "voxtral":
                self._at(checkpoint).download_files(["tekken.json"])  # others that have it also have a tokenizer.json
        return checkpoint

    def fetch_weights(self, checkpoint: Checkpoint) -> None:
        if checkpoint.gguf:
            paths = [Path(file.name) for file in checkpoint.gguf.files.values()]
            if not self._path.exists() and not all(path.is_absolute() and path.is_file() for path in paths):
                checkpoint.gguf = gguf_origin.downloaded(checkpoint.gguf, self)
            return
        origin = self._at(checkpoint)
        for single in _WEIGHT_FILES:
            origin._fetch_from_modules(checkpoint, single, unless=_WEIGHT_FILES, kinds=("Dense", "LayerNorm"))
        if not self.folder:
            origin._download_weights(checkpoint)
        if not any((checkpoint.folder / name).is_file() for name in checkpoint.stored_weight_files()):
            raise LoadError(f"{checkpoint.folder} has no weights: {checkpoint.weight_files()[0]} is missing.")

    def download_files(self, names: Sequence[str]) -> Path:
        return self._download([glob.escape(name) for name in names], ignored=None)

    def cached_folder(self) -> Path | None:
        """With whatever has been downloaded from the repository so far."""
        try:
            return replace(self, offline=True)._download([], ignored=None)
        except LoadError:
            return None

    def read_range(self, name: str, offset: int, count: int) -> tuple[bytearray, int]:
        """Part of a file on the hub, and the size of the whole."""
        if self.hub != "huggingface":
            raise NoRange("ModelScope's client fetches only whole files.")
        headers = build_hf_headers(token=self.token) | {"Range": f"bytes={offset}-{offset + count - 1}"}
        url, patience = hf_hub_url(self._place, name, revision=self.revision), constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with (
                counted(self.model) as tally,
                http_stream_backoff("GET", url, headers=headers, timeout=patience) as reply,
            ):
                if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                    tally.add(total=count)
                    tally.add(written=len(part := bytearray(reply.read())))
                    return part, int(reply.headers["Content-Range"].rpartition("/")[2])
        except Exception as error:
            raise NoRange(f"Reading part of {name} failed: {error}.") from error
        raise NoRange(f"The hub answered {reply.status_code} when asked for part of {name}.")

    @property
    def _place(self) -> str:
        return split_tag(self.model)[0]

    @property
    def _path(self) -> Path:
        return expanded(self._place)

    @property
    def _is_offline(self) -> bool:
        return self.offline or (self.hub == "huggingface" and constants.HF_HUB_OFFLINE)

    def _at(self, checkpoint: Checkpoint) -> "Origin":
        """Held to the commit that its config came from, however the branch has moved since."""
        return replace(self, revision=checkpoint.folder.name) if is_commit(checkpoint.folder.name) else self

    def _cached_commits(self) -> list[str]:
        with suppress(HFValidationError):  # which has a better message elsewhere
            return History(self._place, self.revision).commits() if self.hub == "huggingface" else []
        return []

    def _is_cut_off(self) -> bool:
        """Asked once and briefly, and only if there is something cached to use instead."""
        if not self._cached_commits():
            return False
        if self._is_offline:
            return True
        patience = constants.HF_HUB_ETAG_TIMEOUT
        try:
            HfApi().model_info(self._place, revision=self.revision, token=self.token, timeout=patience)
        except Exception as error:
            return not isinstance(error, RevisionNotFoundError)
        return False

    def _find_gguf(self, *, may_download: bool) -> GgufModel | None:
        """None for a transformers checkpoint, which a folder or repository that has both is taken for."""
        tag = split_tag(self.model)[1]
        if self._path.is_file():
            if tag:
                raise LoadError(f"It is one file, so there is nothing to choose. Leave ':{tag}' out.")
            return gguf_origin.at_path(self._path)
        if self.folder:
            is_gguf_folder = tag or (not _has_weights(self.folder) and names_in(self.folder))
            return gguf_origin.in_folder(self.folder, tag) if is_gguf_folder else None
        if is_gguf(self._place):
            raise LoadError("There is no such file. For one on a hub, write its repository, a colon and its name.")
        cached = self.cached_folder()
        if not tag and cached and _has_weights(cached):
            return None
        try:
            names = self._list_files()
        except LoadError:  # the cache may do
            names = names_in(cached) if cached else []
            if tag and not matching(names, tag):
                raise
        if not tag and (any(map(_is_weight_file, names)) or not any(map(is_gguf, names))):
            return None
        return gguf_origin.on_hub(self, list(filter(is_gguf, names)), tag, may_download=may_download)

    def _list_files(self) -> list[str]:
        with self._explained():
            if self.offline:
                raise ConnectionError
            if self.hub == "huggingface":
                return HfApi().list_repo_files(self._place, revision=self.revision, token=self.token)
            return [file["Path"] for file in _modelscope().HubApi().get_model_files(self._place, self.revision)]

    def _download_weights(self, checkpoint: Checkpoint) -> None:
        """In the first format that the hub has."""
        for single in _WEIGHT_FILES:
            if all((checkpoint.folder / name).is_file() for name in checkpoint.weight_files(single)):
                return
            if checkpoint.weight_files(single) != [single] and "transformers_weights" not in checkpoint.config:
                self.download_files([single, _ALWAYS_THERE])  # whole weights outrank an index, which may be stale
            self.download_files(checkpoint.weight_files(single))
            if checkpoint.has_safetensors:
                return

    def _fetch_named_templates(self) -> None:
        try:
            if not self.folder:
                self._download(_NAMED_TEMPLATES, ignored=None)
        except DownloadFailed:
            if not self._is_offline:
                raise
            log.warning("The cache lacks the additional_chat_templates of %s. Pull it again.", self.model)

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
        with self._explained():
            return Path(fetch(patterns, ignored))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LoadError:
            raise
        except Exception as error:
            is_misnamed = isinstance(error, HFValidationError | RevisionNotFoundError)
            raise (LoadError if is_misnamed else DownloadFailed)(f"{self._explain(error)}.") from error

    def _from_hugging_face(self, patterns: list[str], ignored: str | None) -> str:
        def download() -> str:
            with counted(self.model) as tally:
                return snapshot_download(
                    self._place,
                    revision=self.revision,
                    token=self.token,
                    local_files_only=self.offline,
                    allow_patterns=patterns,
                    ignore_patterns=ignored,
                    tqdm_class=tally.hugging_face_bar(),
                )

        history = History(self._place, self.revision)
        history.note()
        folder = with_retries(download)
        history.note()
        return folder

    def _from_modelscope(self, patterns: list[str], ignored: str | None) -> str:
        with counted(self.model) as tally:
            return _modelscope().snapshot_download(
                self._place,
                revision=self.revision,
                local_files_only=self.offline,
                allow_patterns=patterns,
                ignore_patterns=ignored,
                progress_callbacks=[tally.modelscope_callback()],
            )

    def _explain(self, error: Exception) -> str:
        if isinstance(error, HFValidationError):
            return "There is no such folder, and it is not a Hugging Face model id"
        if self._is_offline:
            return "It is not a folder, nor all in the cache, and offline mode is on. Serve it once with a network"
        if isinstance(error, GatedRepoError):
            return f"It is gated. Accept its terms at huggingface.co/{self._place} and set HF_TOKEN"
        if isinstance(error, RevisionNotFoundError):
            return f"It has no branch, tag or commit named '{self.revision}'"
        if isinstance(error, RepositoryNotFoundError):
            return "There is no such folder or Hugging Face model. Check the spelling, or set HF_TOKEN if it is private"
        return f"It is not a folder, and downloading it failed: {' '.join(str(error).split()).rstrip('.')}"
