"""Applies a request's constraint and logit bias inside vLLM's workers, whichever model runner they have."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from manymodal.constraints.guide import Rules
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.sampling import Guide
from manymodal.engines.vllm.engine import EXTRA_ARGUMENT
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.registry import family_for

log = logging.getLogger(__name__)


class Choice:
    """One choice's changes to its row of logits."""

    def __init__(
        self, guide: Guide | None, stops: Sequence[int], bias: Mapping[int, float], device: torch.device
    ) -> None:
        self.accepted = 0
        self.guide = guide  # until the reply has ended
        self._stops = stops
        self._biased = torch.tensor(list(bias), dtype=torch.long, device=device)
        self._bias = torch.tensor(list(bias.values()), dtype=torch.float32, device=device)

    def accept(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self.accepted += 1
            # vLLM may run further steps before it hears that the reply has ended.
            if self.guide and (self.guide.exhausted or token_id in self._stops):
                self.guide = None
            if self.guide:
                self.guide.accept(token_id)

    def adjust(self, logits: Tensor) -> None:
        if len(self._biased):
            logits[self._biased] += self._bias
        if not self.guide or self.guide.exhausted:
            return
        try:
            banned = self.guide.banned(lambda: int(logits.argmax()))
        except Exception as error:  # raising would end every request; stopping makes this one end in "length"
            log.warning("A constraint failed: %s", type(error).__name__)
            logits.fill_(-torch.inf)[self._stops[0] if self._stops else 0] = 0
            return
        if banned is not None:
            logits[: len(banned)].masked_fill_(torch.from_numpy(banned).to(logits.device), -torch.inf)


class Constraints:
    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        checkpoint = Checkpoint(Path(vllm_config.model_config.model))
        self._grammars = cast(Family, family_for(checkpoint)(checkpoint, FamilyOptions())).constraints.grammars
        self._grammars.vocabulary()
        self._device = device

    def start(self, params: Any) -> Choice | None:
        if not (asked := (params.extra_args or {}).get(EXTRA_ARGUMENT)):
            return None
        constraint, stops = asked["constraint"], asked["stop_token_ids"]
        guide = Rules.from_json(constraint, self._grammars).start(set(stops)) if constraint else None
        return Choice(guide, stops, dict(asked["logit_bias"]), self._device)
