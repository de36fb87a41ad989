"""Where the benchmark keeps things."""

import os
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path.home() / ".cache/manymodal"
PEERS = Path(os.environ.get("BENCH_PEERS", CACHE / "peers"))
