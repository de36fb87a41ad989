"""This machine's name and ceilings."""

import json
import math
import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.folders import CACHE, HERE
from bench.results import Figures, Run
from bench.rounds import Contender


@dataclass(frozen=True)
class Ceilings:
    bytes_a_second: float
    flops: float

    def seconds(self, read_bytes: float, operations: float) -> float:
        """At best, reading and multiplying overlap wholly."""
        return max(read_bytes / self.bytes_a_second, operations / self.flops)


@cache
def _probe_program() -> Path:
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    flags, program = ["-O3", native, "-ffp-contract=fast", "-fopenmp"], CACHE / "limits"
    CACHE.mkdir(parents=True, exist_ok=True)
    subprocess.run([os.environ.get("CC", "cc"), *flags, HERE / "limits.c", "-o", program, "-lm"], check=True)
    return program


def _probe(*arguments: str) -> Figures:
    environment = {**os.environ, "OMP_PROC_BIND": "true"}
    return json.loads(subprocess.check_output([_probe_program(), *arguments], env=environment))


def read_gb_s() -> float:
    return _probe("memory")["read_gb_s"]


MACHINE = Contender("machine", lambda: [_probe()])


def ceilings(run: Run) -> Ceilings:
    """The best measured between that run's own rounds, since a busy neighbour can only lower them."""
    probes = [sample["figures"] for sample in run.samples if sample["contender"] == MACHINE.name]
    best = (max((probe[figure] for probe in probes), default=math.nan) for figure in ("read_gb_s", "gflops"))
    return Ceilings(*(1e9 * value for value in best))


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def describe() -> str:
    stated = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(cores())} cores of {stated[1] if stated else platform.machine()}"
