"""Builds the native kernels with AddressSanitizer, and runs their tests on that build. Needs GCC on Linux."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BUILT = "SANITIZED_KERNELS"
TESTS = [
    f"tests/backends/test_{name}.py"
    for name in (
        "native_against_plain",
        "attention",
        "delta_net",
        "adapters",
        "int16",
        "quantized_products",
        "standing_team",
    )
]


def build_and_run():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-Ccmake.build-type=None", "-Ccmake.define.CMAKE_CXX_FLAGS=-O1 -fsanitize=address"]
        subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "-t", folder, *flags, "."], check=True)
        (module,) = Path(folder).glob("manymodal/backends/cpu/_native*")
        # The sanitizer has to be loaded first, and needs the C++ library beside it to catch exceptions.
        preload = " ".join(
            subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")
        )
        settings = {BUILT: str(module), "LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [sys.executable, "-m", __spec__.name, *sys.argv[1:]], env=os.environ | settings
        ).returncode


def run_tests():
    import pytest
    import torch

    from manymodal.backends.cpu import memory

    spec = importlib.util.spec_from_file_location("manymodal.backends.cpu._native", os.environ[BUILT])
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules[spec.name] = module
    # The sanitizer guards the ends of what malloc returns, and knows nothing of slabs cut from mapped memory.
    memory._SLAB_BYTES = 0
    memory._map = lambda size, advice: torch.zeros(size, dtype=torch.uint8)
    return pytest.main(["--capture=sys", *TESTS, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(run_tests() if BUILT in os.environ else build_and_run())
