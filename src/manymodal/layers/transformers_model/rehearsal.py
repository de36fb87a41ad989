"""Runs a model on stand-in weights, to learn what it does and to prove that our way of running it changes nothing.

It is at the model's real size, in float32 whatever the weights will be, so the comparison can be tight. And it needs no
weights, so that a model that fails it is sized and loaded for the reference engine instead.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from manymodal.backends.cache import NO_STATE, CacheSpec, blocks_for
from manymodal.backends.ops import Attention
from manymodal.backends.plain.backend import PlainBackend
from manymodal.backends.step import Segment, step_of
from manymodal.layers.model import LongRope
from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.attention import AttentionRecorder
from manymodal.layers.transformers_model.mixers import mixers_of
from manymodal.layers.transformers_model.model import TransformersModel
from manymodal.layers.transformers_model.module import PackedModule, long_rope_of, set_implementation
from manymodal.layers.transformers_model.recurrent import StateLayout, StateRecorder, cache_spec_of
from manymodal.layers.transformers_model.stand_ins import Uses, put_stand_ins

_CPU = torch.device("cpu")
_PROMPT_TOKENS, _NEIGHBOUR_TOKENS = 21, 3
_FIRST_CHUNK = 19  # the second is short, or a recurrent state that was lost between them would have decayed anyway
_TOLERANCE = 1e-3  # for the logits' deviation, as a share of their spread; rounding gives up to 3e-5 at real sizes


class Findings(NamedTuple):
    specs: Sequence[Attention]
    cache_specs: Sequence[CacheSpec]
    uses: Uses
    offsets_by_row: bool
    state_layouts: Mapping[int, StateLayout]


class _Script(NamedTuple):
    """A prompt and the first token of its reply, and a neighbour at the far end of the context."""

    tokens: list[int]
    neighbour: list[int]
    neighbour_positions: list[int]
    logits: Tensor  # after the neighbour, the prompt and that token


def _as_transformers_runs_it(module: Any, context_length: int) -> _Script:
    set_implementation(module, "eager")
    long_rope, vocabulary = long_rope_of(module), module.config.get_text_config().vocab_size
    length = _PROMPT_TOKENS + bool(long_rope and long_rope.after == _PROMPT_TOKENS)  # the engine sees to the switch
    special = {value for key, value in vars(module.config).items() if "token" in key and isinstance(value, int)}
    ordinary = [token for token in range(min(vocabulary, 1000)) if token not in special]
    ids = torch.tensor([[ordinary[37 * index % len(ordinary)] for index in range(length + _NEIGHBOUR_TOKENS)]])
    prompt, neighbour = ids.split([length, _NEIGHBOUR_TOKENS], dim=1)
    module.generation_config = transformers.GenerationConfig()
    options = transformers.GenerationConfig(max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    reply = module.generate(prompt, attention_mask=torch.ones_like(prompt), generation_config=options)
    positions = torch.arange(_NEIGHBOUR_TOKENS)[None] + max(context_length - _NEIGHBOUR_TOKENS, 0)
    far = module(input_ids=neighbour, position_ids=positions).logits[0, -1:]
    tokens = reply.sequences[0, :-1].tolist()
    return _Script(tokens, neighbour[0].tolist(), positions[0].tolist(), torch.cat([far, *reply.logits]))


def _stretch(long_rope: LongRope | None, prompt_length: int) -> float:
    return long_rope.stretch_for(prompt_length) if long_rope else 1.0


def _as_we_run_it(model: TransformersModel, script: _Script) -> Tensor:
    """The prompt goes in two chunks, the second beside the neighbour, and then its reply goes on alone."""
    tokens, length, far = script.tokens, len(script.tokens) - 1, script.neighbour_positions
    windows, blocks = {spec.window for spec in model.cache_specs}, blocks_for(len(tokens))
    model.allocate(len(tokens) + len(far), dict.fromkeys(windows, blocks + 1), states=2)

    def own(start: int, end: int, *, read: int, written: int) -> Segment:
        tables, stretch = dict.fromkeys(windows, range(blocks)), _stretch(model.long_rope, length)
        return Segment(start, end - start, tables, stretch, states=(read, written))

    neighbour = Segment(0, len(far), dict.fromkeys(windows, (blocks,)), _stretch(model.long_rope, far[-1] + 1))
    mixed = [*script.neighbour, *tokens[_FIRST_CHUNK:length]]
    positions = [[position] for position in (*far, *range(_FIRST_CHUNK, length))]
    steps = [
        step_of([own(0, _FIRST_CHUNK, read=NO_STATE, written=0)], tokens=tokens[:_FIRST_CHUNK]),
        step_of(
            [neighbour, own(_FIRST_CHUNK, length, read=0, written=1)],
            tokens=mixed,
            positions=positions,
            logit_rows=[len(far) - 1, len(mixed) - 1],
        ),
        step_of([own(length, length + 1, read=1, written=0)], tokens=tokens[length:], logit_rows=[0]),
    ]
    return torch.cat([model.forward(step) for step in steps])


def _record(module: Any, script: _Script) -> tuple[PackedModule, AttentionRecorder, Mapping[int, StateLayout]]:
    packed, step = PackedModule(module, _CPU), step_of([Segment(0, len(script.tokens), {})], tokens=script.tokens)
    states = StateRecorder()
    try:
        packed(step, recorder := AttentionRecorder(), states)
    except (TypeError, RuntimeError):
        packed.offsets_by_row = False
        packed(step, recorder := AttentionRecorder(), states)
    if not recorder.specs and not states.layouts:
        raise CannotHonour("a model that does not use transformers' attention interface")
    return packed, recorder, states.layouts


@torch.inference_mode()
def rehearse(module: Any, context_length: int) -> Findings:
    """Uses up an empty module. Raises `CannotHonour`, or whatever the module does when it is run our way."""
    uses = Uses()
    if not (module._supports_attention_backend or module._can_set_attn_implementation() or mixers_of(module)):
        raise CannotHonour("a model that does not use transformers' attention interface")
    put_stand_ins(module, uses)
    script = _as_transformers_runs_it(module, context_length)
    packed, recorded, layouts = _record(module, script)
    cache_specs = [*recorded.cache_specs, *map(cache_spec_of, layouts.values())]
    model = TransformersModel(PlainBackend(_CPU, torch.float32), packed, recorded.specs, cache_specs, layouts)
    error = (_as_we_run_it(model, script) - script.logits).std(1) / script.logits.std(1)
    if not (error < _TOLERANCE).all():
        raise CannotHonour("this model, whose answers change when its rows are batched")
    return Findings(recorded.specs, cache_specs, uses, packed.offsets_by_row, layouts)
