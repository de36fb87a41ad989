"""Our logits processor for vLLM's V2 model runner. Its workers import this module by its name."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from manymodal.loading.vllm_constraints import Choice, Constraints


class Processor(LogitsProcessor):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._constraints = Constraints(vllm_config, req_states.device)
        self._requests = req_states
        self._choices: dict[int, Choice | None] = {}  # by slot

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """A preempted request is added again, and its guide then catches up from the start of the reply."""
        self._choices[req_idx] = choice = self._constraints.start(sampling_params)
        return choice is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        # We never ask vLLM to speculate, so each request has one row, and the bound on its length is exact.
        requests, lengths = self._requests, ctx.seq_lens_upper_bound_np.tolist()
        newest: list[int] = []
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            choice = self._choices.get(slot)
            if choice is None or lengths[row] < requests.prefill_len.np[slot]:  # mid-prefill, the draw is discarded
                continue
            unread = int(requests.prompt_len.np[slot]) + choice.accepted
            if choice.follows_tokens and unread < lengths[row]:
                newest = newest or ctx.input_ids.tolist()  # waits for the device, so only once and only if need be
                if unread < lengths[row] - 1:
                    choice.accept(requests.all_token_ids.gpu[slot, unread : lengths[row] - 1].tolist())
                choice.accept([newest[row]])
            choice.adjust(logits[row])
        return logits
