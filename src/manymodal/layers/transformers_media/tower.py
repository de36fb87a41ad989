"""All of a multimodal module that comes before its decoder, on our matrices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from manymodal.backends.ops import Backend
from manymodal.layers import siglip
from manymodal.layers.transformers_media.fused import fuse_layers, runs_of_layers
from manymodal.layers.transformers_media.parts import Blueprint, Inputs, decoder_of, embed, name_of
from manymodal.layers.transformers_media.probe import MediaFindings
from manymodal.layers.transformers_model.filling import put_weights
from manymodal.layers.transformers_model.module import put
from manymodal.layers.transformers_model.names import Source, Whole, find_sources
from manymodal.layers.transformers_model.shortcuts import add_shortcuts
from manymodal.weights.store import Weights


def stored_path(sources: Mapping[str, Source], path: str, tensor: str) -> str:
    """What the checkpoint calls the part at `path`, judging by one of its tensors."""
    source = sources.get(f"{path}.{tensor}")
    return source.name.removesuffix(f".{tensor}") if isinstance(source, Whole) else path


def _fuse(module: Any, sources: Mapping[str, Source], weights: Weights, backend: Backend) -> list[str]:
    runs, telltale = runs_of_layers(module), f"{siglip.NAMES.attention_norm}.weight"
    for run in runs:
        stored = (weights.under(stored_path(sources, name, telltale)) for name in run.names)
        fuse_layers(run.layers, siglip.load_stack(run.config, stored, backend))
    return [name for run in runs for name in run.names]


class Tower:
    def __init__(
        self,
        blueprint: Blueprint,
        findings: MediaFindings,
        embed_tokens: Callable[[Tensor], Tensor],
        weights: Weights,
        backend: Backend,
    ) -> None:
        """`embed_tokens` is the loaded decoder's, for the tokens of text among a picture's."""
        self._device, self._module = backend.device, (module := blueprint.empty_module(backend.device))
        sources, table = find_sources(module, weights.stored), module.get_input_embeddings()
        left = [name_of(module, part) for part in (decoder_of(module), module.get_output_embeddings(), table)]
        left += _fuse(module, sources, weights, backend) if findings.can_fuse else []
        leaving = tuple(f"{name}." for name in left)
        put_weights(module, sources, findings.uses.without_lookups(), weights, backend, role="other", leaving=leaving)
        add_shortcuts(module, backend)
        for name, parameter in list(module.named_parameters(remove_duplicate=False)):
            if name.startswith(leaving):  # which takes no memory, and spoils whatever is made from it
                put(module, name, torch.full((), torch.nan, device=self._device).expand(parameter.shape))
        table.forward = partial(embed_tokens)  # a module would be taken for a part of it

    def __call__(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """A row for each token, and whether the media changed that row."""
        rows, is_filled = embed(self._module, inputs, self._device)
        return rows.float(), is_filled.cpu()
