"""Checks a request against the checkpoint, and says what the engine needs to know about it."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

import torch
import transformers

from manymodal.backends.ops import Backend
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.engine import Engine
from manymodal.core.errors import LoadError, Unsupported
from manymodal.core.notices import Notice
from manymodal.core.sampling import Sampling
from manymodal.core.speech import SpeechRequest, Transcribed
from manymodal.core.tasks import Task
from manymodal.families.base import BaseFamily, Description, FamilyOptions
from manymodal.families.whisper.model import Spectrogram, WhisperDecoder, WhisperModel
from manymodal.families.whisper.passage import RATE
from manymodal.families.whisper.rules import TimestampRules
from manymodal.families.whisper.transcriber import Clip, Transcriber
from manymodal.families.whisper.vocabulary import Vocabulary
from manymodal.layers.audio_tower import WhisperTower
from manymodal.layers.vit import ACTIVATIONS
from manymodal.media.audio import read_recording
from manymodal.media.pauses import cut_at_pauses
from manymodal.tokenizing.tokenizer import Tokenizer
from manymodal.weights.store import Weights

_SMALLEST_MULTILINGUAL_VOCABULARY = 51_865
_HOP = 160


def _read_config(checkpoint: Checkpoint) -> Any:
    return transformers.WhisperConfig.from_pretrained(checkpoint.folder)


def _is_multilingual(checkpoint: Checkpoint) -> bool:
    by_size = checkpoint.config.get("vocab_size", 0) >= _SMALLEST_MULTILINGUAL_VOCABULARY
    return checkpoint.read_json("generation_config.json").get("is_multilingual", by_size)


class WhisperFamily(BaseFamily[SpeechRequest, Clip, Transcribed]):
    def __init__(self, checkpoint: Checkpoint, options: FamilyOptions) -> None:
        super().__init__(checkpoint, options)
        self.context_length, self.input_kinds, self.tasks = self.describe(checkpoint, options.max_model_len)
        self.config = config = _read_config(checkpoint)
        self.tokenizer, self.vocabulary = Tokenizer.load(checkpoint), config.vocab_size
        if config.activation_function not in ACTIVATIONS:
            raise LoadError(f"The activation {config.activation_function} is not supported.")
        self._extractor = extractor = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        expected = (RATE, _HOP, 2 * _HOP * config.max_source_positions, config.num_mel_bins)
        if (extractor.sampling_rate, extractor.hop_length, extractor.n_samples, extractor.feature_size) != expected:
            raise LoadError("preprocessor_config.json does not describe the features that config.json calls for.")
        self.control = Vocabulary(self.tokenizer, multilingual=_is_multilingual(checkpoint))

        generation = checkpoint.config | checkpoint.read_json("generation_config.json")
        self._suppressed = [i for i in generation.get("suppress_tokens") or () if 0 <= i < self.control.end]
        self._latest_start: int = generation.get("max_initial_timestamp_index") or 50
        heads = generation.get("alignment_heads") or ()
        # A distilled model may still list its teacher's heads.
        fits = all(layer < config.decoder_layers and head < config.decoder_attention_heads for layer, head in heads)
        self._aligning_heads = heads if fits else ()

    @classmethod
    def describe(cls, checkpoint: Checkpoint, max_model_len: int | None) -> Description:
        config = _read_config(checkpoint)
        # The turbo and distilled models, whose decoders are shallow, answer a request to translate with a transcript.
        translates = _is_multilingual(checkpoint) and 6 * config.decoder_layers > config.encoder_layers
        tasks: tuple[Task, ...] = ("transcription", "translation") if translates else ("transcription",)
        return Description(config.max_target_positions, ("audio",), tasks)

    def build_inputs(self, request: SpeechRequest) -> Clip:
        languages = self.control.language_codes(request.language, request.languages)
        context, room = self._context(request.prompt, request.keywords), self.context_length // 2
        if request.time_words and not self._aligning_heads:
            reason = "This model cannot time words: its generation_config.json names no usable alignment_heads."
            raise Unsupported(reason, "timestamp_granularities")
        recording = read_recording(request.audio, "file")
        return Clip(
            context[-room:],  # Whisper's own rule, since a prompt stands for the speech just before
            notices=(Notice("truncated", "prompt"),) if len(context) > room else (),
            request=request,
            runs=cut_at_pauses(recording.stream(RATE), RATE, self._extractor.n_samples),
            duration=float(recording.seconds),
            languages=languages,
        )

    def build_generate_kwargs(self, request: SpeechRequest, prompt: Clip) -> Sampling:
        """For a window's first attempt."""
        return Sampling(self.context_length, request.temperature, stop_token_ids=frozenset([self.control.end]))

    def build_streaming_iter(
        self, engine: Engine, prompt: Clip, sampling: Sampling
    ) -> AsyncGenerator[Transcribed, None]:
        return Transcriber(prompt, sampling, engine, self.tokenizer, self.control).events()

    def load(self, weights: Weights, backend: Backend, sequences: int) -> WhisperModel:
        extractor, control = self._extractor, self.control
        filters = torch.tensor(extractor.mel_filters, dtype=torch.float32).T
        suppressed = torch.tensor(self._suppressed, dtype=torch.long)
        return WhisperModel(
            backend,
            Spectrogram(filters, extractor.n_fft, extractor.hop_length, extractor.n_samples),
            WhisperTower(self.config, weights.under("model.encoder"), backend),
            WhisperDecoder(self.config, weights, backend, sequences, self._aligning_heads),
            TimestampRules(control.end, control.first_timestamp, control.no_speech, suppressed, self._latest_start),
        )

    def _context(self, prompt: str, keywords: Sequence[str]) -> list[int]:
        text, backend = f"{', '.join(keywords)}{'.' * bool(keywords)} {prompt.strip()}".strip(), self.tokenizer.backend
        # Straight to the BPE model, which knows no control tokens and so reads their spellings as text.
        words = backend.pre_tokenizer.pre_tokenize_str(f" {text}") if text else ()
        return [token.id for word, _ in words for token in backend.model.tokenize(word)]
