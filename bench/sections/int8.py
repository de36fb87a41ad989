"""`--quantization int8` against bfloat16, in speed and in perplexity."""

import math
from functools import partial
from statistics import fmean

from bench.client import Client
from bench.contenders import download, manymodal
from bench.folders import HERE
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.sections.variants import compare_rates
from bench.tables import Target
from bench.workloads import STANDARD

_VARIANTS = {"int8": ("--quantization", "int8"), "bfloat16": ()}
_PERPLEXITY_TOLERANCE = 0.01


async def _perplexity(known: Figures, client: Client) -> Figures:
    if not known:  # it does not vary from round to round
        scores = await client.logprobs((HERE / "perplexity.txt").read_text())
        known |= {"perplexity": math.exp(-fmean(scores)), "perplexity_tokens": len(scores)}
    return known


def measure(recorder: Recorder) -> None:
    choices, entries = recorder.choices, []
    for name, flags in _VARIANTS.items():
        workloads = STANDARD | {"perplexity": partial(_perplexity, {})}
        chosen = (workloads[workload] for workload in choices.among("solo", "crowd", "perplexity"))
        entries.append(manymodal(download(choices.text_model), *flags).contender(name, *chosen))
    recorder.alternate(entries)


def report(run: Run) -> str:
    speeds = compare_rates(run, "int8", "bfloat16", {"solo": Target("at least", 1.6), "crowd": Target("at least", 1)})
    quantized, full = (run.median(name, "perplexity") for name in _VARIANTS)
    if math.isnan(change := quantized / full - 1):
        return speeds
    met = "met" if abs(change) <= _PERPLEXITY_TOLERANCE else "NOT met"
    return (
        f"{speeds}\n\nPerplexity on {run.median('int8', 'perplexity_tokens'):,.0f} tokens: {quantized:.3f} in int8 and "
        f"{full:.3f} in bfloat16, {change:+.2%}. The target, within {_PERPLEXITY_TOLERANCE:.0%}, is {met}."
    )
