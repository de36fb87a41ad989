"""The least that a model must read and multiply, from its config, and so the least time that a workload can take."""

import json
from dataclasses import dataclass
from pathlib import Path

from bench.machine import Ceilings
from bench.prompts import Json

VALUE_BYTES = 2  # bfloat16


def read_config(model: Path) -> Json:
    return json.loads((model / "config.json").read_text())


@dataclass(frozen=True)
class DecoderCost:
    """Of a Llama."""

    body: int  # the weights of the layers' matrices
    last_feed_forward: int  # of those; only a prompt's last token needs it
    head: int
    cached_bytes: int  # for each token
    attention_operations: int  # for each pair of tokens

    @classmethod
    def of(cls, config: Json) -> "DecoderCost":
        width, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        size = config.get("head_dim") or width // heads
        queries, keys = heads * size, config["num_key_value_heads"] * size
        feed_forward = 3 * width * config["intermediate_size"]
        body = layers * (width * (2 * queries + 2 * keys) + feed_forward)
        return cls(
            body, feed_forward, width * config["vocab_size"], 2 * keys * layers * VALUE_BYTES, 4 * queries * layers
        )

    @property
    def weight_bytes(self) -> int:
        return (self.body + self.head) * VALUE_BYTES

    def _prefill_operations(self, prompt: float, cached: float) -> float:
        each = 2 * (self.body - self.last_feed_forward) + self.attention_operations * (cached + prompt) / 2
        return (prompt - cached) * each + 2 * (self.last_feed_forward + self.head)

    def first_token_s(self, machine: Ceilings, prompt: float, cached: float) -> float:
        """`cached` of the prompt's tokens need no work."""
        return machine.seconds(self.weight_bytes + cached * self.cached_bytes, self._prefill_operations(prompt, cached))

    def step_s(self, machine: Ceilings, context: float, users: int = 1) -> float:
        operations = users * (2 * (self.body + self.head) + self.attention_operations * context)
        return machine.seconds(self.weight_bytes + users * context * self.cached_bytes, operations)

    def decode_rate(self, machine: Ceilings, prompt: float, output: float) -> float:
        return 1 / self.step_s(machine, prompt + output / 2)

    def throughput(self, machine: Ceilings, users: int, prompt: float, cached: float, output: float) -> float:
        """With the prompts read in one pass, and then every step full."""
        reading = machine.seconds(self.weight_bytes, users * self._prefill_operations(prompt, cached))
        return users * output / (reading + (output - 1) * self.step_s(machine, prompt + output / 2, users))


def picture_operations(config: Json, prompt_tokens: float) -> float:
    """Of SmolVLM's tower and connector. The prompt's text is shorter than one tile."""
    tower, merged = config["vision_config"], config["scale_factor"] ** 2
    width, patches = tower["hidden_size"], (tower["image_size"] // tower["patch_size"]) ** 2
    # The published config leaves out what equals the defaults of transformers.
    layers, inner = tower.get("num_hidden_layers", 12), tower.get("intermediate_size", 3072)
    layer = width * (4 * width + 2 * inner + 2 * patches)
    ends = width * (3 * tower["patch_size"] ** 2 + config["text_config"]["hidden_size"])
    return prompt_tokens // (patches / merged) * patches * 2 * (layers * layer + ends)
