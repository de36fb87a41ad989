"""How to start the daemon and each peer, at its best settings."""

import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from bench.client import read_tokenizer
from bench.folders import PEERS
from bench.machine import cores
from bench.server import Server

OURS = "manymodal"
LLAMA_CPP, OPENVINO = "llama.cpp", "openvino"
SERVERS = ("vllm", "transformers")
PEER_NAMES = (*SERVERS, LLAMA_CPP, OPENVINO)
TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALLER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Without bfloat16 instructions PyTorch emulates that type, and is several times faster in float32.
PYTORCH_DTYPE = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
_GB = 1e9


@cache
def download(model: str) -> Path:
    """Servers are given the folder, so that no start waits for the network."""
    folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"]))
    read_tokenizer(folder)  # now, and not while a start is being timed
    return folder


def stored_bytes(model: Path) -> int:
    return sum(path.stat().st_size for path in model.glob("*.safetensors"))


def pytorch_bytes(model: Path, dtype: str = PYTORCH_DTYPE) -> float:
    """What PyTorch needs to load and run a bfloat16 checkpoint."""
    return stored_bytes(model) * (2 if dtype == "float32" else 1) * 1.1 + 2 * _GB


def installed(peers: Iterable[str]) -> list[str]:
    """It names the others."""
    found = {peer: (PEERS / peer / "bin/python").exists() for peer in peers}
    if absent := [peer for peer in found if not found[peer]]:
        print(f"Not installed in {PEERS}: {', '.join(absent)}. `make peers` installs them.", file=sys.stderr)
    return [peer for peer in found if found[peer]]


def daemon(*arguments: str, dtype: str = "bfloat16") -> list[str]:
    return [sys.executable, "-m", "manymodal", "serve", *arguments, "--device", "cpu", "--dtype", dtype]


def manymodal(
    model: Path,
    *flags: str,
    dtype: str = "bfloat16",
    weights: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> Server:
    """`weights` is a GGUF file of that model, to serve in its place."""
    served = str(weights or model)
    command = daemon(served, *flags, dtype=dtype)
    return Server(command, model, stored_bytes(model) + 2 * _GB, environment, reports_usage=True, served_name=served)


def vllm(model: Path) -> Server:
    venv, cache_gib = PEERS / "vllm", 3
    environment = {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": str(cache_gib),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores())),
        "LD_PRELOAD": str(venv / "lib/libiomp5.so"),
    }
    command = [str(venv / "bin/vllm"), "serve", str(model), "--max-model-len", "4096", "--dtype", PYTORCH_DTYPE]
    return Server(command, model, pytorch_bytes(model) + (cache_gib << 30), environment)


def transformers(model: Path, *, batching: bool = False) -> Server:
    command = [str(PEERS / "transformers/bin/transformers"), "serve", str(model), "--dtype", PYTORCH_DTYPE]
    if batching:
        command += ["--continuous-batching", "--cb-num-blocks", "256", "--cb-max-batch-tokens", "512"]
    return Server(command, model, pytorch_bytes(model) + batching * 6 * _GB)
