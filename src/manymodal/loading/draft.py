"""Finds, checks, sizes and loads the small model that guesses ahead for a served one."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from manymodal.backends.cache import CacheLayout
from manymodal.backends.choose import choose_backend, resident_bytes, widened
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.engines.batched.draft_model import DraftModel
from manymodal.engines.batched.drafter import Drafter
from manymodal.engines.batched.scheduler import StepLimits
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.registry import family_for
from manymodal.loading.engine_choice import batched_architecture
from manymodal.loading.footprint import weight_bytes
from manymodal.loading.model_files import ModelFiles
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights
from manymodal.weights.unread import check_unread

_MOST_TOKENS = 16_384  # in its cache. Sequences beyond that go without it
_NO_WAY_BACK = "has recurrent layers, whose state cannot be taken back to before a wrong guess"


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    numbers = tokenizer.pretrained.get_vocab()
    return {number: token for token, number in numbers.items() if number not in tokenizer.added}


def _check_vocabulary(draft: Tokenizer, served: Tokenizer) -> None:
    """Added tokens and padding may differ, since a wrong guess does no harm."""
    ours, theirs = _ordinary_tokens(draft), _ordinary_tokens(served)
    if differing := [number for number in ours.keys() & theirs.keys() if ours[number] != theirs[number]]:
        first = min(differing)
        raise LoadError(
            f"It has another vocabulary: its token {first} is {ours[first]!r}, and the served model's is "
            f"{theirs[first]!r}. Choose a smaller model of the same family."
        )


class DraftLoader:
    def __init__(
        self,
        served: Family,
        served_layout: CacheLayout,
        entry: ModelEntry,
        settings: Settings,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Downloads it, if need be."""
        assert entry.draft_model
        self._served, self._entry, self._dtype = served, entry, dtype
        files = ModelFiles(ModelEntry(model=entry.draft_model, hub=entry.hub), settings)
        with self._explained():
            if served_layout.state_bytes:
                raise LoadError(f"The served model {_NO_WAY_BACK}. Leave the draft model out.")
            self._family = family = self._family_of(files.locate())
            files.fetch_weights(family.checkpoint)
            if isinstance(found := batched_architecture(family, entry, device), str):
                raise LoadError(f"The batched engine does not support {found}.")
            self._architecture, self._layout = found, CacheLayout(found.cache_specs(), dtype)
            if self._layout.state_bytes:
                raise LoadError(f"It {_NO_WAY_BACK}. Choose another.")
            weights = Weights.of(family.checkpoint)
        # A guess need not be exact. Four bits cost a small model more right guesses than they save time.
        resident = resident_bytes(device, dtype, entry.kernels)
        is_left = resident is widened or "quantization_config" in family.checkpoint.config
        self._quantization = None if is_left else "int8"
        self._context_length = min(family.context_length, served.context_length, _MOST_TOKENS)
        self._cache = self._layout.bytes_for(min(2 * self._context_length, _MOST_TOKENS), windows=4)
        self.size = weight_bytes(weights, dtype, self._quantization, resident).total + self._cache

    @torch.inference_mode()
    def load(self, device: torch.device, served: StepLimits) -> Drafter:
        family, architecture, rows = self._family, self._architecture, served.rows_with_drafts
        with self._explained():
            backend = choose_backend(device, self._dtype, self._entry.kernels, self._quantization)
            model = architecture.load(weights := Weights.of(family.checkpoint), backend)
            unused = (*family.unused_tensors, *architecture.unused_tensors)
            check_unread(weights.folder, weights.unread(), weights.claimed, unused)
            if backend.is_asynchronous:
                model.allocate(1, dict.fromkeys(self._layout.block_bytes, 1))
                backend.self_check(self._served.vocabulary, model.attention_outside_programs)
            prefill = served.prefill_tokens_beside_streams
            draft = DraftModel(
                model,
                blocks=self._layout.divide(self._cache, self._context_length, rows),
                limits=StepLimits(rows, prefill, prefill, graph_rows=served.graph_rows and rows),
                context_length=self._context_length,
                vocabulary=family.vocabulary,
                served_vocabulary=self._served.vocabulary,
            )
        return Drafter(draft, served)

    def _family_of(self, checkpoint: Checkpoint) -> Family:
        kind = family_for(checkpoint)
        if not issubclass(kind, Family):
            raise LoadError("It is not a model that continues text.")
        if kind.describe(checkpoint, None).input_kinds != ("text",):
            raise LoadError("It takes media. A draft model reads only text, even for a model that takes more.")
        family = kind(checkpoint, FamilyOptions())
        _check_vocabulary(family.tokenizer, self._served.tokenizer)
        return family

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except LoadError as error:
            raise type(error)(f"The draft model {self._entry.draft_model} cannot be used. {error}") from error
