"""llama.cpp's bare decode rate for one user, with no sampling and no HTTP: the figure that `solo` must beat.

    llama_decode.py model.gguf

Needs llama-cpp-python, which compiles for this processor as it installs.
"""

import json
import os
import statistics
import sys
import time

from llama_cpp import Llama  # type: ignore[import-not-found]

PROMPT_TOKENS, NEW_TOKENS = 60, 128


def decode_rate(model: Llama) -> float:
    model.reset()
    model.eval(range(1000, 1000 + PROMPT_TOKENS))
    start = time.perf_counter()
    for token in range(2000, 2000 + NEW_TOKENS):
        model.eval([token])
    return NEW_TOKENS / (time.perf_counter() - start)


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    # Flash attention over its default float16 cache is a little faster than a bfloat16 cache.
    model = Llama(sys.argv[1], n_threads=cores, n_threads_batch=cores, flash_attn=True, verbose=False)
    print(json.dumps({"solo_tok_s": round(statistics.median(decode_rate(model) for _ in range(4)), 1)}))
