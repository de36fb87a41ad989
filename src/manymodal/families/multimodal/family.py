"""Any other image-text or audio-text model that transformers loads, prepared by its own processor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import transformers

from manymodal.backends.ops import Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError, Unsupported
from manymodal.core.prompt import Prompt
from manymodal.core.request import AudioPart, Chat, ImagePart, Message, Request
from manymodal.core.sampling import Sampling
from manymodal.families import dimensions
from manymodal.families.base import Description, FamilyOptions
from manymodal.families.chat import Family
from manymodal.families.multimodal import samples
from manymodal.families.multimodal.decoder import OwnDecoder
from manymodal.families.multimodal.kinds import auto_class_for, media_kinds
from manymodal.families.multimodal.loading import load_processor
from manymodal.families.multimodal.processor import Medium, Processor
from manymodal.families.multimodal.span_prompts import Payload, SpanPrompts
from manymodal.families.multimodal.spelling import Item, Speller
from manymodal.families.multimodal.whole_prompts import WholePrompts, process_bare, with_slots
from manymodal.layers.model import Architecture, MediaEncoder, Model
from manymodal.layers.transformers_media.architecture import TextSide
from manymodal.layers.transformers_media.parts import Blueprint
from manymodal.layers.transformers_media.probe import probe
from manymodal.layers.transformers_media.tower import Tower
from manymodal.layers.transformers_model import CannotHonour, described
from manymodal.weights.store import Weights


class MultimodalFamily(Family):
    runs_on_vllm = False

    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        self.checkpoint = checkpoint
        self._processor = Processor(self.load_processor())
        self.auto_model_class = auto_class = auto_class_for(checkpoint)
        assert auto_class
        self._kinds = media_kinds(self.read_config())
        self.input_kinds = ("text", *self._kinds)
        super().__init__(checkpoint, options)
        if "image" not in self._kinds and not (self.template and self._processor.slot("audio")):
            raise LoadError(f"This {checkpoint.model_type} model has no chat template with a place for audio.")
        slots = (self.tokenizer.id_of(self._processor.slot(kind)) for kind in self._kinds)
        self.placeholders_past_vocabulary = {slot for slot in slots if slot and slot >= self.vocabulary}
        self._blueprint = Blueprint(self.config, auto_class)
        self._lack: str | None = None
        self._prompts: SpanPrompts | WholePrompts
        try:
            self._prompts = self._probed()
        except Exception as error:
            failure = f"this model, which fails when its media are taken one at a time ({described(error)})"
            self._lack = str(error) if isinstance(error, CannotHonour) else failure
            self._prompts = WholePrompts(self._processor, self.controls)

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        context_length = dimensions.context_length(config.get_text_config(), max_model_len)
        return Description(context_length, ("text", *media_kinds(config)), cls.tasks)

    def build_inputs(self, request: Request) -> Prompt:
        prompt = super().build_inputs(request)
        # Granite Speech switches its adapter off for text alone, and here it is part of the weights.
        if self.checkpoint.adapter and getattr(self.config, "has_lora_adapter", False) and not prompt.media:
            raise Unsupported("This model's adapter is only for prompts with audio in them.", request.input_param)
        return prompt

    def build_generate_kwargs(self, request: Request, prompt: Prompt) -> Sampling:
        sampling = super().build_generate_kwargs(request, prompt)
        reads_prompt = sampling.repetition_penalty != 1 or sampling.score_prompt
        if reads_prompt and max(prompt.token_ids) >= self.vocabulary:
            reason = "With media in a prompt, this model has no repetition_penalty and no logprobs for the prompt."
            raise Unsupported(reason, "repetition_penalty" if sampling.repetition_penalty != 1 else "prompt_logprobs")
        return sampling

    def load_processor(self) -> Any:
        return load_processor(self.checkpoint)

    def template_sources(self) -> dict[str, str]:
        built_in = self._processor.own.chat_template
        return super().template_sources() or ({"default": built_in} if isinstance(built_in, str) else {})

    def written_markers(self) -> Iterable[str]:
        return [str(spelling) for name, spelling in vars(self._processor.own).items() if name.endswith("_token")]

    def build_chat(self, chat: Chat) -> Prompt:
        is_bare = self.template is None and bool(chat.media)
        text = self._bare_text(chat) if is_bare else self.render(chat)
        prompt = self._prompts.build(text, [Medium.of(part, self.media) for part in chat.media], is_bare=is_bare)
        return replace(prompt, opens_reply=chat.ending == "reply")

    def drop_caches(self) -> None:
        super().drop_caches()
        if isinstance(self._prompts, SpanPrompts):
            self._prompts.forget()

    def missing_encoder_feature(self) -> str | None:
        return self._lack

    def own_architecture(self) -> OwnDecoder | None:
        return None if self._lack else OwnDecoder(self._blueprint, self._spans.findings, self.context_length)

    def transformers_architecture(self) -> Architecture | None:
        if self._lack:
            return None
        return TextSide(self.checkpoint, self.context_length, self._blueprint, self._spans.findings)

    def encoder_for(self, model: Model, weights: Weights, backend: Backend) -> MediaEncoder:
        findings = self._spans.findings
        embed_tokens = OwnDecoder(self._blueprint, findings, self.context_length).token_embeddings(model)
        return self._spans.encoder(Tower(self._blueprint, findings, embed_tokens, weights, backend))

    def largest_media(self) -> Payload:
        return Payload(Item(samples.largest(self._processor, self._kinds[0])), 0)

    def reference_media_inputs(self, prompt: Prompt) -> Mapping[str, Any]:
        return self._prompts.reference_inputs(prompt)

    @property
    def _spans(self) -> SpanPrompts:
        assert isinstance(self._prompts, SpanPrompts)
        return self._prompts

    def _bare_text(self, chat: Chat) -> str:
        """A model with no chat template, such as PaliGemma, takes pictures and one text."""
        if len(chat.messages) > 1 or chat.messages[0].role != "user":
            raise Unsupported("This model has no chat template, so it takes a single user message.", "messages")
        return self.controls.escape(chat.messages[0].text)

    def _ask_about(self, media: Sequence[Medium]) -> tuple[str, Mapping[str, Any]]:
        processor = self._processor
        if self.template is None:
            return with_slots(processor, samples.TEXT, media), process_bare(processor, samples.TEXT, media)
        parts = [(ImagePart if medium.kind == "image" else AudioPart)("", medium.where) for medium in media]
        rendered = self.template.render(Chat((Message("user", (*parts, samples.TEXT)),)))
        return rendered, processor(rendered, media)

    def _probed(self) -> SpanPrompts:
        """Prompts are built before an engine is chosen, so this cannot wait for that."""
        processor, text = self._processor, self.tokenizer.encode(samples.TEXT)
        speller = Speller(processor, self.tokenizer, self.controls, self._kinds)
        speller, tried = samples.try_processor(speller, self._ask_about)
        prompts = SpanPrompts(speller, findings := probe(self._blueprint, tried, text), lambda: self.context_length)
        if findings.bidirectional_kinds:
            layouts = [prompts.layout(Item(samples.largest(processor, kind))) for kind in findings.bidirectional_kinds]
            # Gemma 4 comes nearest to its budget with pictures of other shapes.
            budget = getattr(getattr(processor.own, "image_processor", None), "max_soft_tokens", 0)
            self.longest_bidirectional_span = max(budget, *(len(span) for one in layouts for span in one.spans))
        return prompts
