"""What the batched engine runs, and what is known of it before any weight is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from manymodal.backends.cache import CacheSpec, KVCache, Window
from manymodal.backends.ops import Attention, Backend
from manymodal.backends.step import Step
from manymodal.weights.store import Weights

# Turns a media span's payload into [span length, hidden size].
MediaEncoder = Callable[[Any], Tensor]


class LongRope(NamedTuple):
    """Other frequencies take over past `after` tokens, and from the start for a prompt that is longer."""

    after: int
    recomputes: bool  # a reply that grows past it has all its keys computed again, as Phi-3's do

    def stretch_for(self, prompt_length: int) -> float:
        """As `Step.rope_stretch` has it."""
        return 2.0 if prompt_length > self.after else 1.0


class Model(ABC):
    remark = ""  # for the operator
    has_experts = False
    has_int8_cache = False  # set before `allocate`
    encoder: MediaEncoder | None = None  # set by whoever loads it
    long_rope: LongRope | None = None
    attention_outside_programs: Sequence[Attention] = ()

    def __init__(self, backend: Backend, cache_specs: Sequence[CacheSpec]) -> None:
        self.backend = backend
        self.cache_specs = cache_specs

    @abstractmethod
    def allocate(self, max_rows: int, blocks: Mapping[Window | None, int], states: int = 1) -> None:
        """Reserve the buffers, so many blocks for each group of layers, and so many recurrent states."""

    def capture(self, max_rows: int, context_length: int) -> bool:
        """After `allocate`, record small steps as graphs. Says whether that was done."""
        return False

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """Float32 logits for the step's logit rows. The next step may overwrite them."""

    def encode(self, media: Any) -> Tensor:
        """Runs on a thread of its own, beside the steps."""
        assert self.encoder, "this model has no media encoder"
        return self.backend.run_encoder(partial(self.encoder, media))

    def _new_caches(self, blocks: Mapping[Window | None, int], states: int) -> list[Any]:
        """A `KVCache` for each layer, or a recurrent layer's tensor of states, or None if it keeps nothing."""
        caches: list[KVCache | Tensor | None] = []
        for layer, spec in enumerate(self.cache_specs):
            if spec.state_size:
                caches.append(self.backend.state_cache(spec, states, layer))
            elif spec.values_per_token:
                caches.append(self.backend.kv_cache(spec, blocks[spec.window], layer, int8=self.has_int8_cache))
            else:
                caches.append(None if spec.shared_with is None else caches[spec.shared_with])
        return caches


class Architecture(ABC):
    """A decoder as its config describes it."""

    unused_tensors: Sequence[str] = ()  # patterns for what its checkpoints may hold, and it never uses

    @abstractmethod
    def missing_feature(self) -> str | None:
        """What the config needs that this cannot honour, if anything. If so, nothing else may be asked."""

    @abstractmethod
    def cache_specs(self) -> Sequence[CacheSpec]: ...

    @abstractmethod
    def load(self, weights: Weights, backend: Backend) -> Model: ...
