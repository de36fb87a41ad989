"""Finds out, on stand-in weights, whether a module does no more with media than put rows in its placeholders' places.

transformers' `generate` is given a prompt with several pictures or clips. The module is then given only that prompt's
tokens, with rows that were made from each picture or clip alone. Every layer of the decoder must get the same in both.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from manymodal.backends.cache import Window
from manymodal.layers.transformers_media.abridged import ThinAttention, skip_repeated_layers
from manymodal.layers.transformers_media.fused import fuse_layers, runs_of_layers
from manymodal.layers.transformers_media.parts import (
    CPU,
    Blueprint,
    Inputs,
    beside_decoder,
    decoder_of,
    embed,
    inputs_on,
)
from manymodal.layers.transformers_media.trace import Trace, Tracer, differing_tensors, mask_pairs
from manymodal.layers.transformers_model import CannotHonour
from manymodal.layers.transformers_model.attention import Mask
from manymodal.layers.transformers_model.stand_ins import Uses, put_stand_ins


class Alone(NamedTuple):
    """One picture or clip, as the processor gives it."""

    inputs: Inputs
    length: int  # of its tokens; any after them are a companion's


class Sample(NamedTuple):
    together: Inputs
    each: Sequence[Alone]


class MediaFindings(NamedTuple):
    placeholders: frozenset[int]
    bidirectional_kinds: frozenset[str]  # whose neighbouring placeholders see each other
    bidirectional_windows: frozenset[Window | None]  # of the layers in which they do
    windows: frozenset[Window | None]  # of all the layers
    has_plain_decoder: bool  # text goes through the decoder and the head as in a text model
    towers: Sequence[str]  # the parts that only media go through
    can_fuse: bool  # the tower's SigLIP or CLIP layers
    uses: Uses


def _as_we_call(module: Any, ids: Tensor) -> Any:
    return module(input_ids=ids, position_ids=torch.arange(ids.shape[1])[None], use_cache=True)


def _as_generate_calls(module: Any, inputs: Inputs) -> None:
    module.generation_config = transformers.GenerationConfig()
    all_rows = {"logits_to_keep": 0} if "logits_to_keep" in inspect.signature(module.forward).parameters else {}
    module.generate(**inputs, **all_rows, generation_config=transformers.GenerationConfig(max_new_tokens=1))


def _allowed(mask: Mask, length: int) -> Tensor:
    zero, indices = torch.zeros((), dtype=torch.long), torch.arange(length)
    return mask.allows(zero, zero, indices[:, None], indices)


def _bidirectional_windows(theirs: Trace, ours: Trace, runs: Tensor) -> frozenset[Window | None]:
    """`runs` numbers each run of placeholders from 1, and has 0 for text."""
    ahead = ((runs[:, None] == runs) & (runs > 0)).triu()
    looks_ahead: dict[Window | None, bool] = {}
    for their_mask, our_mask in mask_pairs(theirs, ours):
        wanted, causal = _allowed(their_mask, len(runs)), _allowed(our_mask, len(runs))
        differs = not wanted.equal(causal)
        is_like_its_group = looks_ahead.setdefault(our_mask.window, differs) == differs
        if (differs and not wanted.equal(causal | ahead)) or not is_like_its_group:
            raise CannotHonour("media that changes what the tokens of text attend to")
    return frozenset(window for window, does in looks_ahead.items() if does)


def _try_sample(module: Any, tracer: Tracer, sample: Sample) -> tuple[set[int], frozenset[Window | None]]:
    """Its placeholders, and the windows in which they see each other."""
    placeholders, rows, starts = set(), [], []
    for inputs, length in sample.each:
        own, is_filled = (x[:length] for x in embed(module, inputs))
        placeholders |= set(inputs["input_ids"][0, :length][is_filled].tolist())
        rows.append(own[is_filled])
        starts.append((is_filled.int().diff(prepend=torch.zeros(1, dtype=torch.int)) > 0)[is_filled])
    ids = sample.together["input_ids"]
    is_placeholder = torch.isin(ids[0], torch.tensor([*placeholders], dtype=torch.long))
    if not placeholders or is_placeholder.sum() != sum(map(len, rows)):
        raise CannotHonour("media that does not take the place of tokens")

    def put_rows(decoder: Any, arguments: Any, named: Mapping[str, Any]) -> None:
        named["inputs_embeds"][0, is_placeholder] = torch.cat(rows)

    theirs = tracer(lambda: _as_generate_calls(module, inputs_on(CPU, sample.together)))
    with decoder_of(module).register_forward_pre_hook(put_rows, with_kwargs=True):
        ours = tracer(lambda: _as_we_call(module, ids))
    if name := next(differing_tensors(theirs, ours), None):
        raise CannotHonour(f"media that does more than take the place of tokens (it changes the layers' {name})")
    runs = torch.zeros_like(ids[0]).masked_scatter(is_placeholder, torch.cat(starts).cumsum(0))
    return placeholders, _bidirectional_windows(theirs, ours, runs)


def _try_text(module: Any, tracer: Tracer, ids: Tensor) -> tuple[Sequence[str], frozenset[Window | None], bool]:
    """The parts that it leaves idle, the layers' windows, and whether the decoder and the head do all the work."""
    decoder, head, parts, called = decoder_of(module), module.get_output_embeddings(), [*beside_decoder(module)], set()
    with ExitStack() as hooks:
        for name, part in parts:
            for inner in part.modules():
                hooks.enter_context(inner.register_forward_pre_hook(lambda *_, name=name: called.add(name)))
        logits = _as_we_call(module, ids).logits
    wrapped, bare = tracer(lambda: _as_we_call(module, ids)), tracer(lambda: _as_we_call(decoder, ids))
    masks = mask_pairs(wrapped, bare)
    is_plain = (
        type(decoder) is transformers.MODEL_MAPPING.get(type(decoder.config), None)
        and head.bias is None
        and not any(differing_tensors(wrapped, bare))
        and all(one.window == other.window for one, other in masks)
        and logits.equal(head(_as_we_call(decoder, ids)[0]))
    )
    return [name for name, _ in parts if name not in called], frozenset(mask.window for mask, _ in masks), is_plain


def _can_fuse(module: Any, samples: Mapping[str, Sample]) -> bool:
    """Not if the module reads what lies between two layers that we would run as one."""
    if not (runs := runs_of_layers(module)):
        return False
    for run in runs:
        fuse_layers(run.layers, lambda x: x)
    return all(embed(module, sample.each[0].inputs)[0].isfinite().all() for sample in samples.values())


@torch.inference_mode()
def probe(blueprint: Blueprint, samples: Mapping[str, Sample], text: Sequence[int]) -> MediaFindings:
    """Takes a sample for each kind of media. Raises `CannotHonour`, or whatever the module does when run our way."""
    module, uses = blueprint.empty_module(CPU), Uses()
    put_stand_ins(module, uses)
    tracer = Tracer(module)
    for _, part in beside_decoder(module):
        skip_repeated_layers(part)
    with ThinAttention():
        tried = {kind: _try_sample(module, tracer, sample) for kind, sample in samples.items()}
        towers, windows, is_plain = _try_text(module, tracer, torch.tensor([text]))
        can_fuse = _can_fuse(module, samples)
    bidirectional = {kind: found for kind, (_, found) in tried.items() if found}
    if len(set(bidirectional.values())) > 1:
        raise CannotHonour("kinds of media that are attended to in different ways")
    placeholders = frozenset(token for found, _ in tried.values() for token in found)
    ahead = next(iter(bidirectional.values()), frozenset())
    return MediaFindings(placeholders, frozenset(bidirectional), ahead, windows, is_plain, towers, can_fuse, uses)
