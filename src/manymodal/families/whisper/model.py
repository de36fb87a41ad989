"""Whisper on our kernels. Only the attention from text to audio runs in PyTorch, which also lets it be read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from manymodal.backends.ops import Kernels, Program, Segment, blocks_for
from manymodal.backends.plain.norms import apply_norm, place_norm
from manymodal.layers.attention import HIDDEN, GroupedQueryAttention
from manymodal.layers.audio_tower import EPS, LAYER_NAMES, WhisperTower
from manymodal.layers.vit import ACTIVATIONS, LayerShape, Projection, load_layer
from manymodal.weights.store import Weights

# Each layer's keys and values for a window of audio, each [heads, positions, channels].
AudioMemory = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Spectrogram:
    filters: Tensor  # [mel bins, frequencies]
    size: int
    hop: int
    window_samples: int

    def __call__(self, samples: Tensor) -> Tensor:
        """Log-mel features as [frames, bins], for a whole window."""
        padded = F.pad(samples, (0, self.window_samples - len(samples)))
        bands = torch.stft(padded, self.size, self.hop, window=torch.hann_window(self.size), return_complex=True)
        power = torch.view_as_real(bands[:, :-1]).square().sum(-1)
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (levels.maximum(levels.max() - 8).T + 4) / 4


class WhisperEncoder:
    def __init__(self, config: Any, weights: Weights, kernels: Kernels) -> None:
        self._tower = WhisperTower(config, weights, kernels)
        self._norm = place_norm(self._tower.final_norm, kernels.device)

    def __call__(self, features: Tensor) -> Tensor:
        return apply_norm(self._tower(features), self._norm)


class _DecoderLayer(NamedTuple):
    attend_to_text: Program
    ask_audio: Program
    finish: Program
    remember: Projection


class Feed(NamedTuple):
    """A sequence's next tokens, and the audio that it is written from."""

    token_ids: Sequence[int]
    past: int
    seat: int  # which part of the cache is its own
    memory: AudioMemory
    attention: list[Tensor] | None  # if a list, the last token's [aligning heads, positions] is added to it


def memory_dtype(kernels_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs run PyTorch's 16-bit attention very slowly."""
    return torch.float32 if device.type == "cpu" else kernels_dtype


class WhisperDecoder:
    def __init__(
        self, config: Any, weights: Weights, kernels: Kernels, seats: int, aligning_heads: Sequence[Sequence[int]]
    ) -> None:
        width, longest = config.d_model, config.max_target_positions
        self._kernels, self._head_count = kernels, config.decoder_attention_heads
        self._blocks_per_seat = blocks_for(longest)
        self._aligning = [[h for layer, h in aligning_heads if layer == i] for i in range(config.decoder_layers)]
        decoder = weights.under("model.decoder")
        storing = kernels if config.tie_word_embeddings else kernels.unquantized()
        self._embedding = head = storing.matrix(decoder.tensor("embed_tokens.weight", config.vocab_size, width))
        if not config.tie_word_embeddings:
            head = kernels.matrix(weights.tensor("proj_out.weight", config.vocab_size, width))
        self._scale = width**0.5 if config.scale_embedding else 1.0
        self._positions = decoder.tensor("embed_positions.weight", longest, width).to(kernels.device, copy=True)
        layers = (decoder.under(f"layers.{index}") for index in range(config.decoder_layers))
        self._layers = [self._load_layer(config, layer, seats) for layer in layers]
        self._head = kernels.program(seats + 1)
        self._head.linear(HIDDEN, "logits", head, norm=decoder.layer_norm("layer_norm", width, EPS))

    def _load_layer(self, config: Any, weights: Weights, seats: int) -> _DecoderLayer:
        kernels, width = self._kernels, config.d_model
        activation = ACTIVATIONS[config.activation_function]
        shape = LayerShape(width, config.decoder_ffn_dim, self._head_count, EPS, activation)
        layer = load_layer(shape, LAYER_NAMES, weights, kernels)
        assert isinstance(layer.attention, GroupedQueryAttention)
        causal = replace(layer.attention, spec=replace(shape.attention, causal=True))
        cross = weights.under("encoder_attn")
        attend, ask, finish = (kernels.program(config.max_target_positions + seats) for _ in range(3))
        causal.add_to(attend, kernels.kv_cache(causal.cached_heads, seats * self._blocks_per_seat))
        query, out = (kernels.matrix(*cross.linear({n: width}, width, bias=True)) for n in ("q_proj", "out_proj"))
        ask.linear(HIDDEN, "queries", query, norm=weights.layer_norm("encoder_attn_layer_norm", width, EPS))
        finish.linear("heard", HIDDEN, out, accumulate=True)
        layer.feed_forward.add_to(finish)
        both, _ = cross.linear({"k_proj": width, "v_proj": width}, width, bias=False)
        bias = F.pad(cross.tensor("v_proj.bias", width), (width, 0))
        return _DecoderLayer(attend, ask, finish, Projection(kernels, kernels.matrix(both, bias)))

    def remember(self, encoded: Tensor) -> AudioMemory:
        dtype, memory = memory_dtype(self._kernels.dtype, self._kernels.device), []
        for layer in self._layers:
            both = layer.remember(encoded).unflatten(1, (2, self._head_count, -1))
            keys, values = both.permute(1, 2, 0, 3).to(dtype).contiguous()
            memory.append((keys, values))
        return memory

    def __call__(self, feeds: Sequence[Feed], wanted_rows: Sequence[int]) -> Tensor:
        """The logits at `wanted_rows` of the feeds' tokens, taken end to end. The next call may overwrite them."""
        device, per_seat = self._kernels.device, self._blocks_per_seat
        ids = torch.tensor([token_id for f in feeds for token_id in f.token_ids], device=device)
        places = torch.tensor([f.past + offset for f in feeds for offset in range(len(f.token_ids))], device=device)
        segments = [
            Segment(f.past, len(f.token_ids), list(range(f.seat * per_seat, (f.seat + 1) * per_seat))) for f in feeds
        ]
        hidden = self._embedding.lookup(ids) * self._scale + self._positions[places]
        for index, layer in enumerate(self._layers):
            hidden = layer.attend_to_text.run({HIDDEN: hidden}, segments)
            queries = layer.ask_audio.run({HIDDEN: hidden}).split([segment.rows for segment in segments])
            heard = [self._listen(query, feed, index) for query, feed in zip(queries, feeds, strict=True)]
            hidden = layer.finish.run({HIDDEN: hidden, "heard": torch.cat(heard)})
        return self._head.run({HIDDEN: hidden[list(wanted_rows)]})

    def _listen(self, queries: Tensor, feed: Feed, layer: int) -> Tensor:
        keys, values = feed.memory[layer]
        queries = queries.unflatten(1, (self._head_count, -1)).transpose(0, 1).to(keys.dtype)
        if feed.attention is not None and (heads := self._aligning[layer]):
            scores = torch.cat([queries[head, -1:] @ keys[head].T for head in heads])
            feed.attention.append(scores.float() * keys.shape[-1] ** -0.5)
        return F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0].transpose(0, 1).flatten(1)


class WhisperModel(NamedTuple):
    spectrogram: Spectrogram
    encoder: WhisperEncoder
    decoder: WhisperDecoder
