"""How to start the daemon and each peer, at its best settings."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from bench.client import read_tokenizer
from bench.folders import HERE, PEERS
from bench.machine import cores
from bench.results import Figures
from bench.server import Server

OURS = "manymodal"
PEER_NAMES = ("vllm", "llama.cpp", "transformers")
TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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


def is_installed(peer: str) -> bool:
    return (PEERS / peer / "bin/python").exists()


def manymodal(model: Path, *flags: str, dtype: str = "bfloat16") -> Server:
    command = [sys.executable, "-m", "manymodal", "serve", str(model), "--device", "cpu", "--dtype", dtype, *flags]
    return Server(command, model, stored_bytes(model) + 2 * _GB, reports_usage=True)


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


def llama_cpp_solo(model: str) -> Iterator[Figures]:
    weights = PEERS / "llama.cpp" / f"{Path(model).name}.gguf"
    if not weights.exists():
        subprocess.run([sys.executable, HERE / "to_gguf.py", model, weights.with_suffix(".part")], check=True)
        weights.with_suffix(".part").rename(weights)
    yield json.loads(subprocess.check_output([PEERS / "llama.cpp/bin/python", HERE / "llama_decode.py", weights]))
