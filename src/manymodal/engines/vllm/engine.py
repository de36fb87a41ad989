"""vLLM's async engine, fed our token ids and our processed media. Prompts, parsing and usage stay ours."""

import asyncio
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from manymodal.core.checkpoint import SAFETENSORS, Checkpoint
from manymodal.core.engine import EngineLoad, Output, Score
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.prompt import MediaInput, Prompt
from manymodal.core.sampling import Sampling
from manymodal.engines.sampler import LOWEST_LOGPROB, Sampler
from manymodal.engines.token_filter import TokenFilter
from manymodal.engines.worker import Job, WorkerEngine, deliver, failure

EXTRA_ARGUMENT = "manymodal"  # what our logits processor reads

_MOST_STOPS = 128  # vLLM refuses more stop tokens. `_relay` ends the reply at the rest
_SHAPES = ("num_patches", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")  # read on the host, as they are
_ADVICE = "Its own log, above, has the cause. --engine batched may serve this model"


class LogitsProcessors(NamedTuple):
    """Ours for each of vLLM's model runners, as `module:class`."""

    v1: str
    v2: str


def forced_stop(stop_token_ids: Iterable[int]) -> int:
    """The token with which our logits processor ends a reply that cannot go on."""
    return min(stop_token_ids, default=0)


def _score(token_id: int, scores: Mapping[int, Any], alternatives: int) -> Score:
    ranked = sorted(((other, max(s.logprob, LOWEST_LOGPROB)) for other, s in scores.items()), key=lambda x: -x[1])
    return Score(max(scores[token_id].logprob, LOWEST_LOGPROB), ranked[:alternatives], scores[token_id].rank)


def _sampling_params(sampling: Sampling) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    constraint, stops = sampling.constraint, sorted(sampling.stop_token_ids)
    ours = {
        "constraint": constraint and constraint.as_json(),
        "stop_token_ids": stops,
        "logit_bias": list(sampling.logit_bias.items()),  # with over 1,024 ids, vLLM's own would kill its worker
        # vLLM's own would know neither our grammar nor our stop tokens.
        "min_tokens": sampling.min_tokens,
        "allowed_token_ids": list(sampling.allowed_token_ids),
        "bad_words": [list(steps.items()) for steps in sampling.bad_words],
    }
    return SamplingParams(
        max_tokens=max(sampling.max_tokens, 1),
        temperature=sampling.temperature if sampling.temperature >= 0.01 else 0,  # below it, vLLM would round up
        top_p=max(sampling.top_p, 1e-9),
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=int(sampling.uniform(0) * 2**53),
        stop_token_ids=stops[:_MOST_STOPS],
        ignore_eos=True,  # the family has put those that count among the stop tokens
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_alternatives if sampling.score_prompt else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={EXTRA_ARGUMENT: ours} if constraint or sampling.logit_bias or TokenFilter.of(sampling) else None,
    )


def _engine_input(prompt: Prompt, media: Sequence[MediaInput], dtype: torch.dtype) -> Any:
    """In the form that vLLM's own processors leave it, so that it changes no token and no pixel."""
    from vllm.inputs import mm_input, tokens_input
    from vllm.multimodal import inputs as mm

    if not media:
        return tokens_input(list(prompt.token_ids))
    items, hashes, places = defaultdict(list), defaultdict(list), defaultdict(list)
    for one in media:
        fields = {}
        for name, tensor in one.tensors.items():
            tensor = tensor.to(dtype) if tensor.is_floating_point() and name not in _SHAPES else tensor
            if name in one.concatenated:
                config = mm.MultiModalFieldConfig.flat_from_sizes(one.kind, torch.tensor([len(tensor)]))
            else:
                config, tensor = mm.MultiModalFieldConfig.batched(one.kind, keep_on_cpu=name in _SHAPES), tensor[None]
            (fields[name],) = config.build_elems(name, tensor)
        items[one.kind].append(mm.MultiModalKwargsItem(fields))
        hashes[one.kind].append(one.span.key.hex())
        places[one.kind].append(mm.PlaceholderRange(one.span.start, one.span.length))
    return mm_input(list(prompt.token_ids), mm.MultiModalKwargsItems(dict(items)), dict(hashes), dict(places))


def _check_index(folder: Path) -> None:
    """vLLM follows an index even beside whole weights, which transformers and our own engines prefer to it."""
    checkpoint = Checkpoint(folder)
    if checkpoint.indexed_files() not in ([], checkpoint.weight_files()):
        raise LoadError(f"vLLM would read what {SAFETENSORS}.index.json names, which is stale. Delete that file.")


def _config(arguments: Mapping[str, Any], processors: LogitsProcessors) -> Any:
    from vllm import AsyncEngineArgs

    config = AsyncEngineArgs(
        **arguments,
        logits_processors=[processors.v2],
        disable_log_stats=True,
        generation_config="vllm",
        mm_processor_cache_gb=0,  # with that cache on, vLLM would expect to have seen every picture before
        mm_device_do_normalize=False,  # our pixels are normalised already
    ).create_engine_config()
    if not getattr(config, "use_v2_model_runner", True):  # from 0.34 there is no other
        config.model_config.logits_processors = [processors.v1]
    return config


class VllmEngine(WorkerEngine):
    name = "vllm"

    def __init__(
        self,
        arguments: Mapping[str, Any],
        media_inputs: Callable[[Prompt], Sequence[MediaInput]],
        processors: LogitsProcessors,
        *,
        device: torch.device,
        stall_timeout: float,
    ) -> None:
        _check_index(Path(arguments["model"]))
        # vLLM has no arguments for these, and reads some of them as it is imported.
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # a fork would copy our threads' locks
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # it needs nvcc, and seeded requests never use it
        import vllm

        try:
            config = _config(arguments, processors)
            self._vllm = vllm.AsyncLLMEngine.from_vllm_config(config, disable_log_stats=True)
        except Exception as error:
            raise LoadError(f"vLLM could not start: {str(error)[:400]} {_ADVICE}.") from error
        self._media_inputs = media_inputs
        self._running: dict[Job, Future[None]] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, name="vllm client", daemon=True).start()
        self.choices_at_once = max(1, arguments["max_num_seqs"] // 2)
        self.description = f"device {device}, {arguments['dtype']}, kernels from vLLM {vllm.__version__}"
        super().__init__(arguments["max_model_len"], stall_timeout, "vllm")
        self._wake()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it ends the tasks that vLLM leaves
            runner.get_loop().run_forever()

    def load(self) -> EngineLoad:
        engine = getattr(self, "_vllm", None)
        return EngineLoad(running=engine.get_num_unfinished_requests() if engine else 0)

    def close(self, reason: str = "The model has been shut down.") -> None:
        super().close(reason)
        self._thread.join(timeout=30)  # its processes hold the memory until they have gone

    def _add(self, job: Job) -> None:
        given = _engine_input(job.prompt, self._media_inputs(job.prompt), self._vllm.model_config.dtype)
        if job.sampling.cache_salt:
            given["cache_salt"] = job.sampling.cache_salt.hex()
        self._running[job] = asyncio.run_coroutine_threadsafe(self._run(job, given), self._loop)

    def _advance(self) -> bool:
        """It never says that it is idle, so that the death of vLLM's processes is noticed at once."""
        if self._vllm.errored:
            self._shut("vLLM's engine has died. It will be started again.")
        for job, running in list(self._running.items()):
            if running.done() or (job.abandoned and running.cancel()):  # which makes vLLM abort it
                del self._running[job]
        self._wait_for_news()
        return True

    def _reset(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()

    def _release(self) -> None:
        self._reset()
        self._vllm.shutdown()
        self._loop.call_soon_threadsafe(self._loop.stop)
        del self._vllm

    async def _run(self, job: Job, given: Any) -> None:
        try:
            async with aclosing(self._vllm.generate(given, _sampling_params(job.sampling), secrets.token_hex())) as run:
                await self._relay(job, run)
        except Exception as error:
            is_refusal = isinstance(error, ValueError) or "Validation" in type(error).__name__
            deliver([(job, failure(InvalidRequest(f"vLLM refused this request: {error}") if is_refusal else error))])

    async def _relay(self, job: Job, results: Any) -> None:
        sampling, alternatives = job.sampling, job.sampling.logprobs or 0
        sampler = Sampler(replace(sampling, repetition_penalty=1), ())  # to know the end as the other engines do
        watch = None if sampling.constraint else TokenFilter.of(sampling)
        async for result in results:
            (piece,), prompt_scores = result.outputs, []
            if sampling.score_prompt and sampler.generated == 0:
                rows = zip(job.prompt.token_ids[1:], result.prompt_logprobs[1:], strict=True)
                prompt_scores = [_score(token, scores, sampling.prompt_alternatives) for token, scores in rows]
            cached = result.num_cached_tokens or 0
            if sampling.max_tokens == 0:
                return deliver([(job, Output(None, None, "length", cached, prompt_scores))])
            for index, token in enumerate(piece.token_ids):
                score = _score(token, piece.logprobs[index], alternatives) if piece.logprobs else None
                if watch:  # a worker cannot raise at a dead end, so it forces a stop token
                    if token == forced_stop(sampling.stop_token_ids):
                        watch.narrowed(None, self._vllm.model_config.get_vocab_size())
                    watch.accept(token)
                reason = sampler.accept(token)
                deliver([(job, Output(token, score, reason, cached, prompt_scores))])
                prompt_scores = []
                if reason:
                    return None
        raise RuntimeError("vLLM ended the reply early")
