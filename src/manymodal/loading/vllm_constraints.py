"""Enforces our constraints inside vLLM's workers, which import this module by its name."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from manymodal.core.checkpoint import Checkpoint
from manymodal.engines.vllm.engine import CONSTRAINT_KEY
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.registry import family_for

log = logging.getLogger(__name__)


class Constraints(AdapterLogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device, is_pin_memory)
        checkpoint = Checkpoint(Path(vllm_config.model_config.model))
        self._compiler = cast(Family, family_for(checkpoint)(checkpoint, FamilyOptions())).constraints
        self._compiler.prepare()

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[[list[int], Tensor], Tensor] | None:
        if not (described := (params.extra_args or {}).get(CONSTRAINT_KEY)):
            return None
        stops, seen = params.stop_token_ids or [0], 0
        guide = self._compiler.from_json(described).start(set(params.stop_token_ids or ()))

        def restrict(output: list[int], logits: Tensor) -> Tensor:
            nonlocal seen
            for token in output[seen:]:
                guide.accept(token)
            seen = len(output)
            try:
                banned = None if guide.exhausted else guide.banned(lambda: int(logits.argmax()))
            except Exception as error:  # raising would end every request; stopping makes this one end in "length"
                log.warning("A constraint failed: %s", type(error).__name__)
                logits.fill_(-torch.inf)[stops[0]] = 0
                return logits
            if banned is not None:
                logits[: len(banned)].masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)
            return logits

        return restrict
