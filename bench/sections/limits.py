"""The machine's ceilings. Sections that give a share of a limit measure them again in each of their own rounds."""

from bench.contenders import download
from bench.costs import DecoderCost, read_config
from bench.machine import MACHINE, ceilings
from bench.results import Run
from bench.rounds import Recorder
from bench.tables import number, table


def measure(recorder: Recorder) -> None:
    model = recorder.choices.text_model
    recorder.run.facts |= {"model": model, "config": read_config(download(model))}
    recorder.alternate([MACHINE])


def report(run: Run) -> str:
    machine, cost, model = ceilings(run), DecoderCost.of(run.facts["config"]), run.facts["model"]
    rows = [
        ["Memory read, GB a second", number(machine.bytes_a_second / 1e9)],
        ["Multiply-add, GFLOPS", number(machine.flops / 1e9)],
        [f"{model}: one user's decoding, tokens a second", number(machine.bytes_a_second / cost.weight_bytes)],
        [f"{model}: reading a short prompt, tokens a second", number(machine.flops / (2 * cost.body))],
    ]
    return table(["Ceiling", "Figure"], rows)
