"""sentence-transformers' CrossEncoder, with no server.

python -m bench.bare.cross_encoder FOLDER < requests.json
"""

import json
import sys
import time

from sentence_transformers import CrossEncoder

_BATCH_SIZES = (8, 16, 32)  # the last is its default


def _rate(model: CrossEncoder, requests: list[tuple[str, list[str]]], batch_size: int) -> float:
    model.rank(*requests[0], batch_size=batch_size)
    start = time.perf_counter()
    ranked = sum(len(model.rank(*request, batch_size=batch_size)) for request in requests)
    return ranked / (time.perf_counter() - start)


if __name__ == "__main__":
    model, requests = CrossEncoder(sys.argv[1], device="cpu"), json.load(sys.stdin)
    rates = [_rate(model, requests, size) for size in _BATCH_SIZES]
    print(json.dumps({"passages_s": rates[-1], "best_passages_s": max(rates)}))
