"""What any chat model needs to meet the three-method contract."""

import logging
from collections.abc import AsyncGenerator, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import transformers
from pydantic import BaseModel, ConfigDict, ValidationError

from manymodal.backends.ops import Backend
from manymodal.constraints.compiler import ConstraintCompiler
from manymodal.core.call_syntax import CallSyntax
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Engine
from manymodal.core.errors import ContextLengthExceeded, InvalidRequest, LoadError, Unsupported
from manymodal.core.events import Event
from manymodal.core.prompt import MediaInput, Prompt
from manymodal.core.reply_structure import ReplyStructure
from manymodal.core.request import Chat, Request
from manymodal.core.sampling import Sampling
from manymodal.families import dimensions
from manymodal.families.base import TRUNCATE_EMBEDDING_INPUTS, BaseFamily, Description, FamilyOptions
from manymodal.families.defaults import SamplingDefaults, check_token_ids
from manymodal.families.generation_config import read_generation_config
from manymodal.families.intake import Intake
from manymodal.families.prompt_cut import PromptCut
from manymodal.families.raw_prompt import build_raw
from manymodal.layers.model import Architecture, MediaEncoder, Model
from manymodal.layers.pretrained import load_pretrained
from manymodal.media.loader import MediaLoader
from manymodal.parsing.calls.known import FALLBACK
from manymodal.parsing.calls.reader import read_reply
from manymodal.parsing.events import text_events, with_grounding
from manymodal.parsing.structure import ModelSyntax
from manymodal.prompting.chat_template import ChatTemplate
from manymodal.prompting.control_tokens import ControlTokens
from manymodal.prompting.discovery.markers import Markers
from manymodal.prompting.discovery.reasoning import named_reasoning
from manymodal.prompting.template_sources import template_sources
from manymodal.prompting.tool_turns import results_in_call_order
from manymodal.prompting.tools import with_tools
from manymodal.prompting.truncation import build_truncated
from manymodal.tokenizing.gguf_vocabulary import GgufVocabulary
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights

log = logging.getLogger(__name__)

_TOKENS_THAT_OPEN_A_REPLY = 48


class ModelOptions(BaseModel):
    """What an operator may set for one model. A family with options of its own subclasses this."""

    model_config = ConfigDict(extra="forbid")


class Family(BaseFamily[Request, Prompt, Event]):
    """As it stands, this serves any causal model that transformers loads. Subclasses override what differs."""

    tasks = ("chat",)
    input_kinds: tuple[str, ...] = ("text",)
    takes_pages: ClassVar[bool] = True  # a PDF's, as pictures, if it takes pictures at all
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # patterns for what its checkpoints hold, and it never uses
    auto_model_class: str | None = "AutoModelForCausalLM"  # None where transformers has no class
    longest_bidirectional_span = 0  # a step must have room for it
    placeholders_past_vocabulary: Collection[int] = ()  # they have no logit, as Llama 3.2 Vision's has none
    runs_on_vllm: bool = True  # if so, a family that takes media has `vllm_media`
    options_class: ClassVar[type[ModelOptions]] = ModelOptions
    request_fields: ClassVar[tuple[str, ...]] = ()  # of min_pixels, max_pixels, platform and format
    markers: ClassVar[tuple[str, ...]] = ()  # special tokens that users may type, and that replies keep

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.options: Any = self._read_options(options.model_options)
        self.media = MediaLoader(options.fetch_policy)
        self.config = self.read_config()
        self.text_config = self.config.get_text_config()
        self.vocabulary = self.text_config.vocab_size
        self.context_length = dimensions.context_length(self.text_config, options.max_model_len)
        self.runs_on_vllm = self.runs_on_vllm and not checkpoint.gguf

        gguf = None if checkpoint.other_tokenizer else checkpoint.gguf
        tokenizer = GgufVocabulary(gguf).tokenizer() if gguf else self.load_tokenizer()
        self.tokenizer = tokenizer
        sources = self.template_sources()
        if sources and checkpoint.has_given_template:  # it outranks even a template that the family brings
            sources = template_sources(checkpoint)
        self.controls = ControlTokens(tokenizer, "".join([*sources.values(), *self.written_markers()]), self.markers)

        self.generation_config = read_generation_config(checkpoint, self.text_config)
        self._defaults = SamplingDefaults(self.generation_config, tokenizer, self.vocabulary, options.default_sampling)
        self._discover_syntax(sources, takes_media=len(self.input_kinds) > 1)
        if self.template:
            self.template.set_defaults(options.default_template_variables)
        spelled = self._syntax.fixed_text
        shown = {i for i, token in tokenizer.added.items() if token.content in self.markers or token.content in spelled}
        self._hidden_ids = tokenizer.special_ids - (shown - self._defaults.end_ids)
        self.constraints = ConstraintCompiler(tokenizer, self.vocabulary, self._hidden_ids | self._defaults.end_ids)

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        family = cls.__new__(cls)
        family.checkpoint = checkpoint
        text_config = family.read_config().get_text_config()
        return Description(dimensions.context_length(text_config, max_model_len), cls.input_kinds, cls.tasks)

    def build_inputs(self, request: Request) -> Prompt:
        if not isinstance(request.input, Chat):
            return self._build_prompt(request)
        intake = Intake(self.input_kinds, self.request_fields, self.media, bool(self.checkpoint.gguf), self.takes_pages)
        chat = intake.admit(request.input)

        def build(kept: Chat) -> Prompt:
            return self._build_prompt(replace(request, input=kept))

        max_tokens = request.options.max_tokens
        return build_truncated(chat, build, self.context_length, max_tokens) if chat.truncate else build(chat)

    def build_generate_kwargs(self, request: Request, prompt: Prompt) -> Sampling:
        sampling = self._defaults.resolve(request.options, prompt, self.context_length)
        chat, answer = request.input, request.options.output_format
        structure, syntax = ReplyStructure(formatted=answer is not None), self._syntax
        if isinstance(chat, Chat):
            syntax = replace(syntax, calls=self.call_syntax(chat))
            prompt_end, _ = self.tokenizer.decode(prompt.token_ids[-_TOKENS_THAT_OPEN_A_REPLY:])
            structure = syntax.plan(chat, answer, prompt_end)
        rules, notices = self.constraints.compile(request, structure, syntax.calls)
        return replace(sampling, reading=structure, constraint=rules, notices=(*sampling.notices, *notices))

    def build_streaming_iter(self, engine: Engine, prompt: Prompt, sampling: Sampling) -> AsyncGenerator[Event, None]:
        events = text_events(engine.generate(prompt, sampling), self.tokenizer, prompt, sampling, self._hidden_ids)
        if not sampling.reading.is_plain:
            events = read_reply(events, sampling.reading)
        if size := prompt.picture_size:
            return with_grounding(events, lambda text: self.read_grounding(text, size, prompt))
        return events

    def warm_up(self) -> None:
        self.constraints.grammars.vocabulary()

    def drop_caches(self) -> None:
        self.media.forget()
        self.constraints.grammars.clear()

    def read_config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=False)

    def load_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint)

    def template_sources(self) -> dict[str, str]:
        return template_sources(self.checkpoint, self.tokenizer)

    def written_markers(self) -> Iterable[str]:
        """Those that it puts in prompts besides the template's, and that a client's text must not become."""
        return ()

    def build_chat(self, chat: Chat) -> Prompt:
        """A family that takes media, or whose format is in no template, overrides this."""
        return Prompt(self.controls.encode(self.render(chat)), opens_reply=chat.ending == "reply")

    def call_syntax(self, chat: Chat) -> CallSyntax:
        """How the model will write its calls, given the prompt that `with_tools_shown` makes."""
        return self._syntax.calls

    def with_tools_shown(self, chat: Chat) -> Chat:
        """The chat for `build_chat`. Unless the template knows tools, they and their use become ordinary text."""
        return with_tools(chat, self.template, self.controls.escape)

    def render(self, chat: Chat) -> str:
        if self.template is None:
            raise Unsupported("This model has no chat template. Send it a prompt at /v1/completions.", "messages")
        rendered = self.template.render(chat)
        self._refuse_if_vast([self.controls.unescape(rendered)], "messages")  # a template may drop reasoning
        return rendered

    def read_grounding(self, text: str, picture_size: tuple[int, int], prompt: Prompt) -> Mapping[str, Any] | None:
        """The boxes and the action in a reply, for a family whose prompts give a `picture_size`."""
        return None

    def own_architecture(self) -> Architecture | None:
        """The decoder that we have written for it, if any."""
        return None

    def transformers_architecture(self) -> Architecture | None:
        """Its decoder on transformers' layers, if they can stand for it."""
        loads_its_own = type(self).load_reference is not Family.load_reference
        if self.auto_model_class != "AutoModelForCausalLM" or self.input_kinds != ("text",) or loads_its_own:
            return None
        # Late, since it brings in much of transformers.
        from manymodal.layers.transformers_model.architecture import TransformersArchitecture

        return TransformersArchitecture(self.checkpoint, self.context_length)

    def missing_encoder_feature(self) -> str | None:
        """What keeps its media encoder off the batched engine, if anything."""
        return None

    def load_encoder(self, weights: Weights, backend: Backend) -> MediaEncoder | None:
        return None

    def encoder_for(self, model: Model, weights: Weights, backend: Backend) -> MediaEncoder | None:
        """Overridden instead of `load_encoder` where the encoder shares something with the loaded decoder."""
        return self.load_encoder(weights, backend)

    def largest_media(self) -> Any:
        """The payload for which its encoder needs the most memory."""
        return None

    def load_reference(self, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
        """`options` are for `from_pretrained`: a device map, attention and quantization."""
        if self.checkpoint.gguf:
            raise LoadError("The batched engine cannot run it, and no other engine reads GGUF files.")
        if self.auto_model_class is None:
            raise LoadError(f"transformers cannot run {self.checkpoint.model_type}. Use --engine auto or batched.")
        kind = getattr(transformers, self.auto_model_class)
        return load_pretrained(kind, self.checkpoint, dtype=dtype, **{"device_map": device, **options})

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        """What transformers' `generate` needs besides the token ids."""
        return {}

    def vllm_media(self, prompt: Prompt) -> list[MediaInput]:
        return []

    def _discover_syntax(self, sources: Mapping[str, str], *, takes_media: bool) -> None:
        pretrained, added = self.tokenizer.pretrained, self.tokenizer.added
        ends = {added[token_id].content for token_id in self._defaults.end_ids if token_id in added}
        markers = Markers(
            [token.content for token in added.values()], ends, getattr(pretrained, "response_template", None)
        )
        self._own_calls: CallSyntax | None = None
        if not sources:
            self._syntax = ModelSyntax(FALLBACK, named_reasoning(markers, ""))
            return
        template = ChatTemplate(sources, pretrained.special_tokens_map, self.controls, markers, takes_media=takes_media)
        self.template, self._own_calls = template, template.tool_support.syntax
        self._syntax = ModelSyntax(self._own_calls or FALLBACK, template.reasoning, template.frame)
        if not self._own_calls:
            log.log(
                logging.WARNING if template.mentions_tools else logging.INFO,
                "No syntax for tool calls could be worked out from the template in %s. Tools get a fallback prompt.",
                self.checkpoint.folder,
            )

    def _read_options(self, given: Mapping[str, Any]) -> ModelOptions:
        try:
            return self.options_class(**{key: x for key, x in given.items() if key != TRUNCATE_EMBEDDING_INPUTS})
        except ValidationError as error:
            fault, known = error.errors()[0], ", ".join(self.options_class.model_fields) or "none"
            raise LoadError(
                f"Model option {fault['loc'][0]}: {fault['msg']}. This family's options: {known}."
            ) from error

    def _refuse_if_vast(self, texts: Iterable[str], param: str) -> None:
        if self.tokenizer.surely_exceeds(texts, self.context_length):
            raise ContextLengthExceeded(self.context_length, 2 * self.context_length, param, exact=False)

    def _build_prompt(self, request: Request) -> Prompt:
        given, param, limit = request.input, request.input_param, self.context_length
        cut = PromptCut.of(request.options, limit)
        if isinstance(given, Chat) or not (cut and cut.tokens <= limit):
            self._refuse_if_vast(given.texts(), param)
        if isinstance(given, Chat):
            chat = given
            if chat.involves_tools:
                tools = () if chat.tool_choice.mode == "none" else chat.tools
                chat = self.with_tools_shown(replace(chat, messages=results_in_call_order(chat.messages), tools=tools))
            prompt = self.build_chat(chat)
            prompt = replace(prompt, notices=(*chat.notices, *prompt.notices))
        else:
            prompt = build_raw(given, self.tokenizer, self.vocabulary, cut)
        if cut and isinstance(given, Chat):
            prompt = cut.applied_to_chat(prompt, self.tokenizer)
        length = len(prompt.token_ids)
        if length == 0:
            raise InvalidRequest("The prompt is empty, and this model adds no start token of its own.", param)
        is_too_long = length > limit or (length == limit and request.options.max_tokens != 0)
        if is_too_long and not request.options.only_tokenize:
            raise ContextLengthExceeded(limit, length, param)
        exempt = self.placeholders_past_vocabulary if prompt.media else ()
        check_token_ids((token for token in prompt.token_ids if token not in exempt), self.vocabulary, param)
        return prompt
