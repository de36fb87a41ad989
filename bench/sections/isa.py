"""The native kernels held to AVX2, against the plain PyTorch path in its faster type."""

from bench.contenders import PYTORCH_DTYPE, download, manymodal
from bench.results import Run
from bench.rounds import Recorder
from bench.sections.variants import compare_rates
from bench.tables import Target
from bench.workloads import STANDARD


def measure(recorder: Recorder) -> None:
    model = download(recorder.choices.text_model)
    workloads = [STANDARD[name] for name in recorder.choices.among("solo", "crowd")]
    recorder.run.facts["plain"] = plain = f"plain, {PYTORCH_DTYPE}"
    recorder.alternate(
        [
            manymodal(model, "--kernels", "avx2").contender("avx2", *workloads),
            manymodal(model, "--kernels", "plain", dtype=PYTORCH_DTYPE).contender(plain, *workloads),
        ]
    )


def report(run: Run) -> str:
    return compare_rates(run, "avx2", run.facts["plain"], dict.fromkeys(["solo", "crowd"], Target("at least", 1)))
