"""Voxtral, whose prompts transformers leaves to the mistral-common package."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from manymodal.core.errors import LoadError
from manymodal.families.multimodal.family import MultimodalFamily
from manymodal.tokenizing.tokenizer import Tokenizer

_OPENING = "[BEGIN_AUDIO]"
_TEMPLATE = (
    "<s>{% for message in messages %}"
    "{% set content %}{% for part in message.content %}"
    "{{ '[AUDIO]' if part.type == 'audio' else part.text }}{% endfor %}{% endset %}"
    "{% if message.role == 'system' %}[SYSTEM_PROMPT]{{ content }}[/SYSTEM_PROMPT]"
    "{% elif message.role == 'user' %}[INST]{{ content }}[/INST]"
    "{% else %}{{ content.rstrip(' ') }}</s>{% endif %}{% endfor %}"
)


def _processor_class(frames: int, tokens: int) -> Any:
    """Each window of so many frames takes so many tokens."""

    class VoxtralProcessor(transformers.VoxtralProcessor):  # type: ignore[misc]
        __call__ = transformers.ProcessorMixin.__call__
        text_kwargs = {"add_special_tokens": False}  # noqa: RUF012

        def _process_audio(self, audio: Sequence[Any], **options: Any) -> Any:
            options.pop("max_source_positions", None)
            windows = [self._retrieve_input_features([clip], frames, **options) for clip in audio]
            spellings = [_OPENING + self.audio_token * tokens * len(own) for own in windows]
            return {"input_features": torch.cat(windows)}, spellings

    return VoxtralProcessor


class VoxtralFamily(MultimodalFamily):
    def load_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint, transformers.TokenizersBackend, bos_token="<s>", eos_token="</s>")

    def load_processor(self) -> Any:
        tower, tokenizer = self.read_config().audio_config, self.load_tokenizer().pretrained
        if _OPENING not in tokenizer.get_added_vocab():
            raise LoadError(f"The tokenizer lacks the token {_OPENING}.")
        rows, merged = tower.max_source_positions, tower.intermediate_size // tower.hidden_size
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(self.checkpoint.folder)
        return _processor_class(2 * rows, rows // merged)(extractor, tokenizer)

    def template_sources(self) -> dict[str, str]:
        return {"default": _TEMPLATE}
