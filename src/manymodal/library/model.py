"""A loaded model. Its methods block, and may be called from several threads, whose requests are then batched."""

import asyncio
import json
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from manymodal.config.configure import settings_from_values
from manymodal.core.adapter import Adapter, TakesAdapters
from manymodal.core.errors import InvalidRequest, LoadError
from manymodal.core.events import Text
from manymodal.core.request import Request
from manymodal.core.speech import SpeechTask
from manymodal.core.tasks import TaskRequest, WrongModel
from manymodal.dialects.chat_request import ChatBody
from manymodal.dialects.completions import CompletionBody
from manymodal.dialects.embeddings import EmbeddingsBody
from manymodal.dialects.reply import Json
from manymodal.dialects.rerank import RerankBody, ScoreBody, ranking
from manymodal.dialects.speech_reply import SpeechReply
from manymodal.dialects.speech_request import SpeechBody
from manymodal.library.options import TransformersOptions, check_names, plain, read_options
from manymodal.library.results import Result, Stream, add_event
from manymodal.loading import hardware
from manymodal.loading.source import LoadedModel, ModelSource, load_model
from manymodal.serving.pipeline import Choice, prepare, stream, with_adapter

T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]

_ENTRY_KEYS = (
    "sampling",
    "options",
    "adapters",
    "draft_model",
    "tokenizer",
    "chat_template",
    "chat_template_kwargs",
    "hf_overrides",
)
_SCORING_OPTIONS = (
    "instruction",
    "chat_template_kwargs",
    "normalize",
    "use_activation",
    "truncate_prompt_tokens",
    "truncation_side",
    "max_tokens_per_query",
    "max_tokens_per_doc",
)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One of our own, so that a caller's running loop, as in a notebook, makes no difference."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="manymodal library", daemon=True).start()
    return loop


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C stops the work."""
    running = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return running.result()
    finally:
        running.cancel()


def load(model: str | os.PathLike[str], **settings: Any) -> "Model":
    """Load a hub id, folder or GGUF file. `settings` are the flags of `manymodal serve`, such as dtype="float32"."""
    entry = _with_paths_as_text({"model": model} | {key: settings.pop(key) for key in _ENTRY_KEYS if key in settings})
    if "dtype" in settings:
        settings["dtype"] = str(settings["dtype"]).removeprefix("torch.")
    checked = settings_from_values(settings | {"models": [entry]})
    source = ModelSource(checked.models[0], checked)
    adapters = [source.read_adapter(name, path) for name, path in source.entry.adapters.items()]
    loaded = Model(load_model(checked.models[0], checked))
    try:
        for adapter in adapters:
            loaded._attach(adapter)
    except BaseException:
        loaded.close()
        raise
    return loaded


def _with_paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_paths_as_text(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class Model:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._adapters: dict[str, Adapter] = {}

    def generate(self, prompts: str | Sequence[str | Sequence[int]] | Sequence[int], **options: Any) -> list[Result]:
        """Continue texts or lists of token ids, with no chat template. Each prompt gives `n` results, in order."""
        prompts = plain(prompts)
        batch = [prompts] if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int)) else prompts
        choices = []
        for prompt in batch:
            body, extra = read_options(CompletionBody, options, prompt=[prompt])
            (request,) = body.translate(default_max_tokens=None)
            choices += self._prepare(request, extra)
        results = [Result() for _ in choices]
        for index, event in self._events(choices):
            add_event(results[index], event)
        return results

    @overload
    def chat(self, messages: str | Messages, *, stream: Literal[False] = False, **options: Any) -> Result: ...
    @overload
    def chat(self, messages: str | Messages, *, stream: Literal[True], **options: Any) -> Stream: ...
    def chat(self, messages: str | Messages, *, stream: bool = False, **options: Any) -> Result | Stream:
        """Answer messages in OpenAI's shape, or one user message."""
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._answer(listed, options, stream, lambda result: None)

    def conversation(self, system: str | None = None, **options: Any) -> "Conversation":
        return Conversation(self, [{"role": "system", "content": system}] if system else [], options)

    def embed(
        self, inputs: str | Sequence[Any], *, dimensions: int | None = None, **options: Any
    ) -> NDArray[np.float32]:
        """A row for each text, or for each list of token ids."""
        check_names(options, ("truncate_prompt_tokens", "truncation_side", "add_special_tokens", "normalize"))
        fields = options | {"input": inputs, "dimensions": dimensions, "encoding_format": "base64"}
        body = EmbeddingsBody.parse(json.dumps(plain(fields)).encode())
        ((_, embedded),) = self._events(self._choices(body.translate()))
        return embedded.vectors

    def rerank(self, query: str, documents: Sequence[Any], *, top_n: int | None = None, **options: Any) -> list[Json]:
        """The best first, each as its `index` and `relevance_score`."""
        check_names(options, (*_SCORING_OPTIONS, "rank_fields"))
        fields = options | {"query": query, "documents": documents, "top_n": top_n}
        ((_, scored),) = self._events(self._choices(RerankBody.parse(json.dumps(plain(fields)).encode()).translate()))
        return ranking(scored.scores, top_n)

    def score(
        self, queries: str | Sequence[str], documents: str | Sequence[str], **options: Any
    ) -> NDArray[np.float64]:
        """A score for each document, against the one query or against its own."""
        check_names(options, _SCORING_OPTIONS)
        fields = options | {"queries": queries, "documents": documents}
        ((_, scored),) = self._events(self._choices(ScoreBody.parse(json.dumps(plain(fields)).encode()).translate()))
        return np.array(scored.scores)

    def transcribe(self, audio: str | os.PathLike[str] | bytes, *, translate: bool = False, **options: Any) -> Json:
        """A file's transcript as verbose_json. `options` are language, prompt, temperature, timestamp_granularities."""
        check_names(options, ("language", "prompt", "temperature", "timestamp_granularities"))
        file = audio if isinstance(audio, bytes) else Path(audio).read_bytes()
        body = SpeechBody.checked(options | {"file": file, "response_format": "verbose_json"})
        task: SpeechTask = "translation" if translate else "transcription"
        reply = SpeechReply(body, task)
        for index, event in self._events(self._choices(body.translate(task))):
            reply.collect(index, event)
        return reply.whole()

    def close(self) -> None:
        self._loaded.engine.close()
        hardware.release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _answer(
        self, messages: Messages, options: Mapping[str, Any], stream: bool, on_finish: Callable[[Result], None]
    ) -> Result | Stream:
        body, extra = read_options(ChatBody, options, messages=messages)
        if body.n != 1:
            raise InvalidRequest("A chat gives one result, so n must be 1.", "n")
        choices = self._prepare(body.translate()[0], extra)
        result = Result(dropped_turns=choices[0][0].dropped_turns)

        def pieces() -> Iterator[str]:
            for _, event in self._events(choices):
                add_event(result, event)
                if isinstance(event, Text) and event.text:
                    yield event.text
            on_finish(result)

        if stream:
            return Stream(pieces(), result)
        list(pieces())
        return result

    def _choices(self, request: TaskRequest) -> list[Choice]:
        name, family = self._loaded.name, self._loaded.family
        if request.task not in family.tasks:
            raise WrongModel(name, family.tasks, request.task)
        return _wait_for(prepare(family, [request]))

    def _prepare(self, request: Request, extra: TransformersOptions) -> list[Choice]:
        if extra.adapter is not None and extra.adapter not in self._adapters:
            known = ", ".join(self._adapters) or "none"
            raise InvalidRequest(f"There is no adapter '{extra.adapter}'. The model has {known}.", "adapter")
        choices = [extra.apply(choice, self._loaded) for choice in self._choices(request)]
        return choices if extra.adapter is None else with_adapter(choices, self._adapters[extra.adapter])

    def _attach(self, adapter: Adapter) -> None:
        if not isinstance(engine := self._loaded.engine, TakesAdapters):
            raise LoadError(f"The adapter {adapter.name} needs a model that generates text on the batched engine.")
        _wait_for(engine.attach(adapter))
        self._adapters[adapter.name] = adapter

    def _events(self, choices: Sequence[Choice]) -> Iterator[tuple[int, Any]]:
        """Leaving early, by Ctrl-C too, stops the work."""
        arrived: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()

        async def pump() -> None:
            async with aclosing(stream(self._loaded, choices, self._loaded.engine.choices_at_once * 2)) as events:
                async for item in events:
                    arrived.put(item)

        running = asyncio.run_coroutine_threadsafe(pump(), _loop())
        running.add_done_callback(lambda _: arrived.put(None))
        try:
            yield from iter(arrived.get, None)
            running.result()
        finally:
            running.cancel()


class Conversation:
    """A chat that keeps its history in `messages`. A turn that fails, or is not read to its end, is not kept."""

    def __init__(self, model: Model, messages: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
        self.messages = messages
        self._model = model
        self._options = options

    @overload
    def send(self, content: Any, *, stream: Literal[False] = False, **options: Any) -> Result: ...
    @overload
    def send(self, content: Any, *, stream: Literal[True], **options: Any) -> Stream: ...
    def send(self, content: Any, *, stream: bool = False, **options: Any) -> Result | Stream:
        """`content` is a user's text or parts, or else whole messages, such as tools' results."""
        given = plain([content] if isinstance(content, Mapping) else content)
        are_messages = isinstance(given, list) and given and isinstance(given[0], dict) and "role" in given[0]
        new = given if are_messages else [{"role": "user", "content": given}]
        options = {**self._options, **options}
        return self._model._answer(
            [*self.messages, *new], options, stream, lambda result: self.messages.extend([*new, result.message])
        )
