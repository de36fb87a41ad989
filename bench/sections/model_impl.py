"""A Llama on transformers' layers, as any architecture without layers of ours runs, against the same on our own."""

from functools import partial

from bench.contenders import manymodal
from bench.results import Run
from bench.rounds import Recorder
from bench.sections.families import RATES, through_our_server, workload
from bench.tables import JUDGED, Target, number, table
from bench.wide_checkpoints import checkpoint
from bench.wide_configs import LLAMA

_THEIRS, _OURS = "transformers' layers", "our layers"


def measure(recorder: Recorder) -> None:
    model, both = checkpoint(LLAMA), partial(workload, LLAMA, through_our_server)
    servers = {_THEIRS: ["--model-impl", "transformers"], _OURS: []}
    recorder.alternate(
        [
            manymodal(model, "--no-speculation", *flags).contender(name, both, warm=False)
            for name, flags in servers.items()
        ]
    )


def report(run: Run) -> str:
    rows = []
    for figure, (title, _) in RATES.items():
        theirs, ours = (run.median(name, figure) for name in (_THEIRS, _OURS))
        rows.append([title, number(theirs), number(ours), *Target("at least", 0.75).cells(theirs / ours)])
    return table([f"{LLAMA}, tokens a second", _THEIRS, _OURS, *JUDGED], rows)
