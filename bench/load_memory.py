"""Peak memory while loading a random-weight checkpoint of DeepSeek-V2-Lite's widths, cut to five layers (5.7 GB).

python -m bench.load_memory
"""

import multiprocessing
import resource
import tempfile
from pathlib import Path

import psutil

from tests.support import published, tokenizers
from tests.support.running import load

_SHARD_BYTES = 10**9
_SIZES = {
    "vocab_size": 102400,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 5,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "topk_method": "greedy",
}


def write_checkpoint(folder: Path) -> None:
    tokenizers.byte_level().save_pretrained(folder)
    published.write_model(folder, published.DEEPSEEK | _SIZES, _SHARD_BYTES)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, so that its memory does not count toward our peak.
        writer = multiprocessing.get_context("spawn").Process(target=write_checkpoint, args=(Path(name),))
        writer.start()
        writer.join()
        shards = [path.stat().st_size for path in Path(name).glob("*.safetensors")]
        before = psutil.Process().memory_info().rss
        load(name)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB
    print(f"Weights {sum(shards) / 1e9:.2f} GB, largest shard {max(shards) / 1e9:.2f} GB")
    print(f"Resident before loading {before / 1e9:.2f} GB, peak growth while loading {(peak - before) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
