"""Speculation on and off: what it gains where the output repeats the input, and what it costs elsewhere."""

import difflib
import math
import random
import zlib

from bench.client import Client
from bench.contenders import download, manymodal
from bench.folders import HERE
from bench.prompts import ASK, user, words
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.sections.variants import compare_rates
from bench.tables import Target
from bench.workloads import STANDARD

_ON, _OFF = "with speculation", "without"
_EDIT = (
    "Ticket {ticket}. Here is inventory.py:\n\n```python\n{source}```\n\n"
    "Rename the class `Inventory` to `Warehouse`. Keep everything else the same, and write out the whole file."
)


async def edit(client: Client) -> Figures:
    """A source file written out again, with one change asked for. A greedy story follows, only to compare its text."""
    source = (HERE / "edit_source.txt").read_text()
    request = _EDIT.format(ticket=random.randrange(1000, 10000), source=source)  # the number defeats a prefix cache
    reply = await client.chat([user(request)], 320, temperature=0)
    story = await client.chat([user(words(12) + ASK)], 48, temperature=0)
    matches = difflib.SequenceMatcher(None, source, reply.text, autojunk=False).get_matching_blocks()
    return {
        "edit_tok_s": reply.decode_rate,
        "edit_output_tokens": reply.tokens,
        "edit_copied_share": sum(match.size for match in matches) / len(reply.text),
        "edit_checksum": zlib.crc32(reply.text.encode()),
        "story_checksum": zlib.crc32(story.text.encode()),
    }


def measure(recorder: Recorder) -> None:
    model, known = download(recorder.choices.text_model), STANDARD | {"edit": edit}
    workloads = [known[name] for name in recorder.choices.among("edit", "solo", "crowd")]
    on, off = manymodal(model), manymodal(model, "--no-speculation")
    recorder.alternate([on.contender(_ON, *workloads), off.contender(_OFF, *workloads)])


def _identical(run: Run, figure: str) -> str:
    on, off = run.by_round(_ON, figure), run.by_round(_OFF, figure)
    return f"{len(on.items() & off.items())} of {len(on.keys() & off.keys())}"


def report(run: Run) -> str:
    targets = {"edit": Target("at least", 1.8), "solo": Target("at least", 0.98), "crowd": Target("at least", 0.98)}
    speeds = compare_rates(run, _ON, _OFF, targets)
    if math.isnan(tokens := run.median(_ON, "edit_output_tokens")):
        return speeds
    return (
        f"{speeds}\n\n`edit` is the decode rate over {tokens:.0f} tokens, "
        f"{run.median(_ON, 'edit_copied_share'):.0%} of whose text is copied from the prompt.\n"
        f"Greedy outputs were identical in {_identical(run, 'edit_checksum')} edits "
        f"and {_identical(run, 'story_checksum')} stories."
    )
