"""Applies a request's constraint, token rules and logit bias inside vLLM's workers, with either model runner."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from manymodal.constraints.guide import Rules
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.sampling import Guide, Sampling
from manymodal.engines.token_filter import TokenFilter
from manymodal.engines.vllm.engine import EXTRA_ARGUMENT, forced_stop
from manymodal.families.base import FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.registry import family_for

log = logging.getLogger(__name__)


class Choice:
    """One choice's changes to its row of logits."""

    def __init__(self, guide: Guide | None, sampling: Sampling, device: torch.device) -> None:
        self.accepted = 0
        self._guide, self._filter = guide, TokenFilter.of(sampling)  # until the reply has ended
        self._stops = sampling.stop_token_ids
        self._biased = torch.tensor(list(sampling.logit_bias), dtype=torch.long, device=device)
        self._bias = torch.tensor(list(sampling.logit_bias.values()), dtype=torch.float32, device=device)

    @property
    def follows_tokens(self) -> bool:
        return bool(self._guide or self._filter)

    def accept(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self.accepted += 1
            # vLLM may run further steps before it hears that the reply has ended.
            if token_id in self._stops or (self._guide and self._guide.exhausted):
                self._guide = self._filter = None
            if self._guide:
                self._guide.accept(token_id)
            if self._filter:
                self._filter.accept(token_id)

    def adjust(self, logits: Tensor) -> None:
        if len(self._biased):
            logits[self._biased] += self._bias
        if self._guide and self._guide.exhausted:
            return
        try:
            banned = self._guide.banned(lambda: int(logits.argmax())) if self._guide else None
            if self._filter:
                banned = self._filter.narrowed(banned, len(logits if banned is None else banned))
        except Exception as error:  # raising would end every request; stopping makes this one end in "length"
            log.warning("A constraint failed: %s", type(error).__name__)
            logits.fill_(-torch.inf)[forced_stop(self._stops)] = 0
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
        sampling = Sampling(
            params.max_tokens,
            logit_bias=dict(asked["logit_bias"]),
            stop_token_ids=frozenset(stops),
            min_tokens=asked["min_tokens"],
            allowed_token_ids=frozenset(asked["allowed_token_ids"]),
            bad_words=list(map(dict, asked["bad_words"])),
        )
        return Choice(guide, sampling, self._device)
