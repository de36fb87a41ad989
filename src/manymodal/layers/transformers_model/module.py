"""Makes a model's module with no weights, and runs it on a step's rows laid end to end."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from manymodal.backends.step import Step
from manymodal.layers.model import LongRope
from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.attention import describe_mask
from manymodal.layers.transformers_model.experts import run_experts
from manymodal.layers.transformers_model.matrices import RowAdapters, using_adapters
from manymodal.layers.transformers_model.mixers import divert, mixers_of
from manymodal.layers.transformers_model.recurrent import Recur

# Is given q, k and v as [1, heads, rows, size], the mask and the other arguments. Returns [1, rows, heads, size].
Attend = Callable[[Tensor, Tensor, Tensor, object, Mapping[str, Any]], Tensor]

OURS = "manymodal"


class _Pass(NamedTuple):
    step: Step
    attend: Attend
    recur: Recur


# Not every model hands its caller's arguments on to its attention.
_current: ContextVar[_Pass] = ContextVar("forward pass")


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return _current.get().attend(query, key, value, attention_mask, options), None


transformers.AttentionInterface.register(OURS, _attend)
transformers.AttentionMaskInterface.register(OURS, describe_mask)
ALL_EXPERTS_FUNCTIONS.register(OURS, run_experts)


def empty_module(
    config: Any, device: torch.device, auto_class: str = "AutoModelForCausalLM", attention: str | None = "eager"
) -> Any:
    """Its parameters are on the meta device, and its buffers have their initial values."""
    with torch.device("meta"):
        module = getattr(transformers, auto_class).from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
        )
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        put(module, name, torch.zeros_like(buffer, device=device))
    module.initialize_weights()
    return module.eval()


def put(module: Any, name: str, value: Tensor) -> None:
    """Unlike setattr, this takes any kind of tensor as a parameter."""
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    (owner._buffers if leaf in owner._buffers else owner._parameters)[leaf] = value


def set_implementation(module: Any, name: str) -> None:
    for part in module.modules():
        if isinstance(config := getattr(part, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = config._experts_implementation = name


class _NoCache(transformers.Cache):  # type: ignore[misc]
    """Our attention keeps the keys and values. This only tells a module how far along each row is."""

    def __init__(self, offsets: Tensor | int) -> None:
        super().__init__(layers=[])
        self._offsets = offsets

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Tensor | int:
        """A module adds this to the rows' indices, which gives each row its place in its own sequence."""
        return self._offsets


def _rope_types(part: Any) -> list[str]:
    kind = getattr(part, "rope_type", None)
    return list(kind.values()) if isinstance(kind, dict) else [kind] if isinstance(kind, str) else []


def _choose_long_rope_by_row(rotary: Any, after: int) -> None:
    """The module itself chooses for a whole batch, by its largest position."""
    own = rotary.forward

    def forward(x: Tensor, position_ids: Tensor) -> Any:
        is_long, stretch = position_ids >= after, _current.get().step.rope_stretch
        if stretch is not None:
            is_long |= stretch.to(x.device) > 1
        short = own(x, position_ids.clamp(max=after - 1))
        if not is_long.any():
            return short
        long = own(x, torch.nn.functional.pad(position_ids, (0, 1), value=after))
        return tree_map(lambda a, b: torch.where(is_long[..., None], b[:, :-1], a), short, long)

    rotary.forward = forward


def put_media_rows(decoder: Any, arguments: Any, named: Mapping[str, Any]) -> None:
    """A hook for the decoder within a multimodal module, which is itself given only token ids."""
    if current := _current.get(None):
        for first, embeddings, _ in current.step.media:
            named["inputs_embeds"][0, first : first + len(embeddings)] = embeddings


class PackedModule:
    """Takes over a module: from here on it runs only through this."""

    def __init__(self, module: Any, device: torch.device) -> None:
        self.module, self._device = module, device
        self.offsets_by_row = True  # if not, it is told that there are no past tokens, since it wants an integer
        set_implementation(module, OURS)
        takes = inspect.signature(module.forward).parameters
        self._cache_argument = "cache" if "cache" in takes else "past_key_values"
        self._selects_rows = "logits_to_keep" in takes
        self.long_rope = long_rope_of(module)
        for part in module.modules():
            if self.long_rope and "longrope" in _rope_types(part):
                _choose_long_rope_by_row(part, self.long_rope.after)
        for number, mixer in enumerate(mixers_of(module)):
            divert(mixer, number, lambda *arguments: _current.get().recur(*arguments))

    def __call__(self, step: Step, attend: Attend, recur: Recur) -> Tensor:
        tokens, positions, rows = (
            x.to(self._device, torch.long) for x in (step.tokens, step.positions[:, 0], step.logit_rows)
        )
        offsets = (step.lengths - step.query_starts[1:]).repeat_interleave(step.query_starts.diff())
        cache = _NoCache(offsets.to(self._device, torch.long) if self.offsets_by_row else 0)
        options = {self._cache_argument: cache} | ({"logits_to_keep": rows} if self._selects_rows else {})
        ids = step.row_adapters
        adapters = None if ids is None else RowAdapters(ids, ids[step.logit_rows] if self._selects_rows else ids)
        before = _current.set(_Pass(step, attend, recur))
        try:
            with using_adapters(adapters):
                output = self.module(input_ids=tokens[None], position_ids=positions[None], use_cache=True, **options)
        finally:
            _current.reset(before)
        return (output.logits[0] if self._selects_rows else output.logits[0, rows]).float().contiguous()


def long_rope_of(module: Any) -> LongRope | None:
    rotaries = [part for part in module.modules() if "longrope" in _rope_types(part)]
    if not rotaries:
        return None
    if any(not isinstance(part.rope_type, str) for part in rotaries):
        raise CannotHonour("LongRoPE in only some layers")
    (after,) = {part.config.rope_parameters["original_max_position_embeddings"] for part in rotaries}
    # Those that drop their cache at the switch do so in this method.
    stock = transformers.GenerationMixin.prepare_inputs_for_generation
    return LongRope(after, recomputes=type(module).prepare_inputs_for_generation is not stock)
