"""transformers' own `generate`, one request at a time: for every architecture that `batched` lacks."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from manymodal.backends.ops import Backend
from manymodal.core.engine import Output, Score
from manymodal.core.prompt import Prompt
from manymodal.engines.sampler import Sampler, sample_next, score_tokens
from manymodal.engines.worker import Job, WorkerEngine, deliver, failure


class _Processor(NamedTuple):
    """transformers inspects `__call__` at every token, which for a plain function takes half a millisecond."""

    process: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        return self.process(ids, logits)


class ReferenceEngine(WorkerEngine):
    name = "reference"

    def __init__(
        self,
        model: Any,
        media_inputs: Callable[[Prompt], Mapping[str, Any]],
        sampling_backend: Backend,
        *,
        context_length: int,
        stall_timeout: float,
    ) -> None:
        # The family has resolved the checkpoint's defaults; left here, they would apply twice.
        model.generation_config = GenerationConfig()
        self._model = model
        self._media_inputs = media_inputs
        self._backend = sampling_backend
        self._waiting: deque[Job] = deque()
        dtype = str(model.dtype).removeprefix("torch.")
        self.description = f"device {model.device}, {dtype}, kernels from transformers"
        super().__init__(context_length, stall_timeout, str(sampling_backend.device))

    def _add(self, job: Job) -> None:
        self._waiting.append(job)

    def _reset(self) -> None:
        self._waiting.clear()

    def _release(self) -> None:
        self._waiting.clear()
        self._model = None

    def _advance(self) -> bool:
        if self._waiting and not (job := self._waiting.popleft()).abandoned:
            try:
                self._run(job)
            except Exception as error:
                deliver([(job, failure(error))])
        return bool(self._waiting)

    def _model_inputs(self, prompt: Prompt) -> dict[str, Any]:
        ids = torch.tensor([prompt.token_ids])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self._media_inputs(prompt)}
        return {
            name: x.to(self._model.device, self._model.dtype if x.is_floating_point() else None)
            if isinstance(x, Tensor)
            else x
            for name, x in inputs.items()
        }

    def _score_prompt(self, job: Job, inputs: Mapping[str, Any]) -> list[Score]:
        logits = self._model(**inputs).logits[0, :-1]
        return score_tokens(logits, job.prompt.token_ids[1:], job.sampling.prompt_alternatives)

    def _search(self, job: Job, inputs: Mapping[str, Any]) -> None:
        """No token is certain until the search ends, so they all come then."""

        def is_abandoned(ids: Tensor, scores: object, **kwargs: object) -> Tensor:
            self._begin_step()
            return torch.full((len(ids),), job.abandoned, device=ids.device)

        sampling, ends = job.sampling, sorted(job.sampling.stop_token_ids)
        config = GenerationConfig(
            max_new_tokens=sampling.max_tokens,
            num_beams=sampling.num_beams,
            do_sample=False,
            repetition_penalty=float(sampling.repetition_penalty),
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else None,
        )
        best = self._model.generate(
            **inputs, generation_config=config, stopping_criteria=StoppingCriteriaList([is_abandoned])
        )
        tokens = best[0, len(job.prompt.token_ids) :].tolist()
        deliver((job, Output(token, None, sampling.finish_reason(token, n))) for n, token in enumerate(tokens, 1))

    def _run(self, job: Job) -> None:
        inputs = self._model_inputs(job.prompt)
        prompt_scores: Sequence[Score] = self._score_prompt(job, inputs) if job.sampling.score_prompt else ()
        if job.sampling.max_tokens == 0:
            deliver([(job, Output(None, finish_reason="length", prompt_scores=prompt_scores))])
            return
        if job.sampling.num_beams > 1:
            self._search(job, inputs)
            return
        sampler = Sampler(job.sampling, job.prompt.token_ids)
        finished = False

        def force_our_pick(ids: Tensor, logits: Tensor) -> Tensor:
            nonlocal finished, prompt_scores
            if finished:  # on an accelerator, generate notices a stop one step late
                return logits
            token, score = sample_next(self._backend, logits[0].contiguous(), sampler)
            reason = sampler.accept(token)
            deliver([(job, Output(token, score, reason, prompt_scores=prompt_scores))])
            finished, prompt_scores = reason is not None, ()
            self._begin_step()
            logits.fill_(-torch.inf)[0, token] = 0
            return logits

        def should_stop(ids: Tensor, scores: object, **kwargs: object) -> Tensor:
            return torch.tensor([finished or job.abandoned], device=ids.device)

        self._model.generate(
            **inputs,
            generation_config=GenerationConfig(max_new_tokens=job.sampling.max_tokens, do_sample=False),
            logits_processor=LogitsProcessorList([_Processor(force_our_pick)]),
            stopping_criteria=StoppingCriteriaList([should_stop]),
        )
        if not finished and not job.abandoned:
            raise RuntimeError("generate() returned before the reply was complete")
