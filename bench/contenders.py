"""How to measure the daemon and each peer, at its best settings. Only one runs at a time."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import torch

from bench import load

TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEERS = Path(os.environ.get("BENCH_PEERS", Path.home() / ".cache/manymodal/peers"))
_START_SECONDS = 900
# Without bfloat16 instructions PyTorch emulates that type, and the peers are several times faster in float32.
_PEERS_DTYPE = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"

Figures = dict[str, float]


@contextmanager
def _server(command: Sequence[str | Path], environment: Mapping[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env={**os.environ, **environment},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            while not _is_up(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.5)
            yield f"{url}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # vLLM has worker processes
            process.wait()


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _measure(
    program: Sequence[str | Path],
    workloads: Sequence[str],
    flags: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Figures:
    figures: Figures = {}
    for model, is_vision in ((TEXT_MODEL, False), (VISION_MODEL, True)):
        if names := [name for name in workloads if (name == "vision") == is_vision]:
            with _server([*program, "serve", model, *flags], environment or {}) as url:
                figures |= asyncio.run(load.measure(url, model, model, names))
    return figures


def _manymodal(workloads: Sequence[str]) -> Figures:
    return _measure([sys.executable, "-m", "manymodal"], workloads, ["--dtype", "bfloat16"])


def _vllm(workloads: Sequence[str]) -> Figures:
    venv = PEERS / "vllm"
    environment = {
        "PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "3",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, psutil.Process().cpu_affinity())),
        "LD_PRELOAD": str(venv / "lib/libiomp5.so"),
    }
    text_only = [name for name in workloads if name not in ("vision", "schema")]  # this build has no torchvision
    return _measure([venv / "bin/vllm"], text_only, ["--max-model-len", "4096", "--dtype", _PEERS_DTYPE], environment)


def _llama_cpp(workloads: Sequence[str]) -> Figures:
    if "solo" not in workloads:
        return {}
    here, weights = Path(__file__).parent, PEERS / "llama.cpp/SmolLM2-360M-Instruct.gguf"
    if not weights.exists():
        subprocess.run([sys.executable, here / "to_gguf.py", TEXT_MODEL, weights.with_suffix(".part")], check=True)
        weights.with_suffix(".part").rename(weights)
    return json.loads(subprocess.check_output([PEERS / "llama.cpp/bin/python", here / "llama_decode.py", weights]))


def _transformers(workloads: Sequence[str]) -> Figures:
    program = [PEERS / "transformers/bin/transformers"]
    plain = ["--dtype", _PEERS_DTYPE]
    batching = [*plain, "--continuous-batching", "--cb-num-blocks", "256", "--cb-max-batch-tokens", "512"]
    batched = [name for name in workloads if name in ("crowd", "document")]
    return _measure(program, batched, batching) | _measure(
        program, [n for n in workloads if n in ("solo", "vision")], plain
    )


@dataclass(frozen=True)
class Contender:
    name: str
    measure: Callable[[Sequence[str]], Figures]

    @property
    def is_installed(self) -> bool:
        return (PEERS / self.name / "bin/python").exists()


OURS = Contender("manymodal", _manymodal)
RIVALS = (Contender("vllm", _vllm), Contender("llama.cpp", _llama_cpp), Contender("transformers", _transformers))
