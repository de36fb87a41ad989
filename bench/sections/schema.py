"""`crowd` held to a JSON schema, as a share of `crowd` without one. Every reply runs to its limit in both."""

import time

from bench.client import Client
from bench.contenders import OURS, download, manymodal
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.workloads import crowd

_SCENE = {
    "place": {"type": "string", "maxLength": 30},
    "mood": {"enum": ["calm", "tense"]},
    "hour": {"type": "integer", "minimum": 0, "maximum": 23},
    "text": {"type": "string"},
}
_SCENES = {"type": "array", "minItems": 10, "items": {"type": "object", "properties": _SCENE, "required": list(_SCENE)}}
_STORY = {"type": "object", "properties": {"scenes": _SCENES}, "required": ["scenes"]}
_LAYOUT = {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": _STORY}}}


async def _held_and_free(client: Client) -> Figures:
    seconds = [0.0, 0.0]
    for held in (0, 1, 1, 0):  # in this order, so that drift cancels
        start = time.perf_counter()
        await crowd(client, ignore_eos=True, **(_LAYOUT if held else {}))
        seconds[held] += time.perf_counter() - start
    return {"schema_share_of_crowd": seconds[0] / seconds[1]}


def measure(recorder: Recorder) -> None:
    recorder.alternate([manymodal(download(recorder.choices.text_model)).contender(OURS, _held_and_free)])


def report(run: Run) -> str:
    return f"With a schema, `crowd` keeps {run.median(OURS, 'schema_share_of_crowd'):.0%} of its throughput."
