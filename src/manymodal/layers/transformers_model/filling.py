"""Reads a checkpoint into an empty module, with our matrices for the weights that it only multiplies or looks up."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.ops import Backend, MatrixStack
from manymodal.layers.transformers_model.matrices import Handle, PackedOperand
from manymodal.layers.transformers_model.module import put
from manymodal.layers.transformers_model.names import Source, Whole
from manymodal.layers.transformers_model.stand_ins import Uses
from manymodal.weights.roles import Role
from manymodal.weights.store import Weights


def _tied(
    module: Any, found: Mapping[str, Source], wanted: Mapping[str, Tensor], weights: Weights
) -> Mapping[str, Source]:
    """Like transformers, believe a stored copy that differs over a config that says it is tied."""
    sources = dict(found)
    for copy, original in module.all_tied_weights_keys.items():
        stored = [sources[name] for name in (original, copy) if name in sources]
        if copy not in wanted or not stored:
            continue
        if len(stored) == 1 or torch.equal(*(source.tensor(weights, wanted[copy]) for source in stored)):
            sources[copy] = sources[original] = stored[0]
    return sources


def put_weights(
    module: Any,
    sources: Mapping[str, Source],
    uses: Uses,
    weights: Weights,
    backend: Backend,
    *,
    role: Role | None = None,
    leaving: tuple[str, ...] = (),
) -> bool:
    """Says whether there are experts among them. `leaving` has prefixes, and `role` is for all that is not a table."""
    wanted = {name: like for name, like in module.state_dict().items() if not name.startswith(leaving)}
    sources, buffers = _tied(module, sources, wanted, weights), dict(module.named_buffers())
    heads = [f"{name}.weight" for name, part in module.named_modules() if part is module.get_output_embeddings()]
    optional = module._keys_to_ignore_on_load_missing or ()
    operands: dict[tuple[Source, bool], PackedOperand] = {}
    for name, like in wanted.items():
        if name not in sources and name in buffers and any(re.search(pattern, name) for pattern in optional):
            continue
        source, shape = sources.get(name, Whole(name)), tuple(like.shape)
        if not uses.can_be_packed(name):
            put(module, name, source.tensor(weights, like).to(backend.device, like.dtype, copy=True))
            continue
        transposed = "transposed product" in uses.of(name)
        if (source, transposed) not in operands:
            is_head = any(sources.get(head) == source for head in heads)
            own: Role | None = "head" if is_head else "table" if "lookup" in uses.of(name) else role
            matrices = source.matrices(weights, shape, transposed)
            packed = backend.stack(matrices) if len(shape) == 3 else backend.matrix(matrices[0], role=own)
            operands[source, transposed] = PackedOperand(packed, transposed, is_head)
        put(module, name, Handle.of(operands[source, transposed], shape, backend.device))
    return any(isinstance(operand.packed, MatrixStack) for operand in operands.values())
