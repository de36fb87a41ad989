"""The three-method contract that every request goes through, and what any causal model needs to meet it."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import transformers

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Engine
from manymodal.core.errors import ContextLengthExceeded, InvalidRequest, LoadError, Unsupported
from manymodal.core.events import Event
from manymodal.core.prompt import Echo, Prompt
from manymodal.core.request import Chat, RawPrompt, Request
from manymodal.core.sampling import Sampling
from manymodal.families.defaults import SamplingDefaults, check_token_ids
from manymodal.kernels.interface import Kernels
from manymodal.media.fetch import FetchPolicy
from manymodal.nn.decoder import BatchedModel
from manymodal.nn.weights import Weights
from manymodal.text.chat_template import ChatTemplate, template_sources
from manymodal.text.events import text_events
from manymodal.text.tokenizer import Tokenizer

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_CONTEXT_IF_UNSTATED = 4096


@dataclass(frozen=True)
class FamilyOptions:
    max_model_len: int | None = None
    fetch_policy: FetchPolicy = field(default_factory=FetchPolicy)


class Family:
    """As it stands, this serves any causal model that transformers loads. Subclasses override what differs.

    Requests call it from several threads at once, so nothing that varies by request is stored on it.
    """

    input_kinds: ClassVar[tuple[str, ...]] = ("text",)
    auto_model_class: ClassVar[str] = "AutoModelForCausalLM"

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self.text_config = self.config.get_text_config()
        self.vocabulary: int = self.text_config.vocab_size
        self.context_length = self._choose_context_length()
        self.tokenizer = Tokenizer.load(checkpoint)
        sources = self.template_sources()
        takes_images = "image" in self.input_kinds
        self.template = ChatTemplate(sources, self.tokenizer, takes_images=takes_images) if sources else None
        stated = {"eos_token_id": getattr(self.text_config, "eos_token_id", None)}
        generation_config = stated | checkpoint.read_json("generation_config.json")
        self._defaults = SamplingDefaults(generation_config, self.tokenizer.pretrained.eos_token_id, self.vocabulary)

    def build_inputs(self, request: Request) -> Prompt:
        """Tokens and media. This blocks, and needs no weights."""
        given = request.input
        prompt = self._build_chat(given) if isinstance(given, Chat) else self._build_raw(given)
        length, param = len(prompt.token_ids), request.input_param
        if length == 0:
            raise InvalidRequest("The prompt is empty, and this model adds no start token of its own.", param)
        if length > self.context_length:
            raise ContextLengthExceeded(self.context_length, f"{length} tokens", param)
        if length == self.context_length and request.options.max_tokens != 0:
            raise ContextLengthExceeded(self.context_length, f"{length} tokens, leaving none for a reply", param)
        check_token_ids(prompt.token_ids, self.vocabulary, param)
        return prompt

    def build_generate_kwargs(self, request: Request, prompt: Prompt) -> Sampling:
        return self._defaults.resolve(request.options, prompt, self.context_length)

    def build_streaming_iter(self, engine: Engine, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Event, None]:
        """One choice's events. Closing the generator cancels the work."""
        return text_events(engine.generate(prompt, sampling), self.tokenizer, prompt, sampling)

    def template_sources(self) -> dict[str, str]:
        return template_sources(self.checkpoint, self.tokenizer)

    def encode_chat(self, chat: Chat, rendered: str) -> Prompt:
        """Tokenize a rendered chat. A family that takes media expands its placeholders here."""
        assert self.template
        return Prompt(self.template.control_tokens.encode(rendered), opens_reply=chat.ending == "reply")

    def missing_batched_feature(self) -> str | None:
        """What keeps this checkpoint off the batched engine, if anything."""
        return f"the {self.checkpoint.model_type} architecture"

    def load_batched(self, weights: Weights, kernels: Kernels) -> BatchedModel:
        raise NotImplementedError

    def load_reference(self, device: torch.device, dtype: torch.dtype) -> Any:
        model, report = getattr(transformers, self.auto_model_class).from_pretrained(
            self.checkpoint.folder, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):  # transformers would leave them random
            raise LoadError(f"The weights in {self.checkpoint.folder} lack {len(missing)} tensors, first {missing[0]}.")
        return model

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        """What transformers' `generate` needs besides the token ids."""
        return {}

    def _choose_context_length(self) -> int:
        stated = (getattr(self.text_config, key, None) for key in _CONTEXT_KEYS)
        limit = next((value for value in stated if isinstance(value, int) and value > 0), None)
        wanted = self.options.max_model_len
        if wanted and limit and wanted > limit:
            raise LoadError(f"--max-model-len {wanted} is more than the {limit} positions that the model has.")
        return wanted or limit or _CONTEXT_IF_UNSTATED

    def _build_chat(self, chat: Chat) -> Prompt:
        if chat.images and "image" not in self.input_kinds:
            where = chat.images[0].where
            raise Unsupported(f"{where} is an image, but this model takes only text.", where)
        if self.template is None:
            raise Unsupported("This model has no chat template. Send it a prompt at /v1/completions.", "messages")
        return self.encode_chat(chat, self.template.render(chat))

    def _build_raw(self, raw: RawPrompt) -> Prompt:
        if not isinstance(raw.content, str):
            check_token_ids(raw.content, self.vocabulary, "prompt")
            return Prompt(raw.content, echo=Echo(*self.tokenizer.decode(raw.content)) if raw.echo else None)
        ids = self.tokenizer.encode(raw.content, add_special_tokens=raw.add_special_tokens)
        if not raw.echo:
            return Prompt(ids)
        offsets = self.tokenizer.offsets_in(raw.content, ids, add_special_tokens=raw.add_special_tokens)
        return Prompt(ids, echo=Echo(raw.content, offsets))
