"""Peak memory while loading a random-weight checkpoint of DeepSeek-V2-Lite's widths, cut to five layers (5.7 GB).

python -m bench.load_memory
"""

import multiprocessing
import resource
import tempfile
from pathlib import Path

import psutil

from bench.wide_checkpoints import write_checkpoint
from bench.wide_configs import CONFIGS
from tests.support.running import load

_CONFIG = CONFIGS["deepseek-v2-lite"] | {"num_hidden_layers": 5}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, so that its memory does not count toward our peak.
        writer = multiprocessing.get_context("spawn").Process(target=write_checkpoint, args=(Path(name), _CONFIG))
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
