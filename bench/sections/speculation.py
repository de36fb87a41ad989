"""What prompt lookup and a draft model gain for one user, and what they cost elsewhere."""

import difflib
import math
import random
import zlib

from bench.client import Client
from bench.contenders import LARGER_MODEL, SMALLER_MODEL, download, manymodal
from bench.folders import HERE
from bench.prompts import ASK, user, words
from bench.results import Figures, Run
from bench.rounds import Recorder
from bench.sections.variants import compare_rates
from bench.tables import Target
from bench.workloads import STANDARD, crowd

_ON, _OFF = "with speculation", "without"
_DRAFTED, _UNDRAFTED = "with a draft model", "with prompt lookup alone"
_QUESTIONS = (
    "How do vaccines work?",
    "What should I see on a weekend in Rome?",
    "Explain the difference between a list and a tuple in Python.",
    "How can I get better at public speaking?",
    "Why did the Roman Empire fall?",
    "Write a short note thanking a neighbour for watering my plants.",
)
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


async def questions(client: Client) -> Figures:
    """One user asks ordinary questions, greedily. The rate is over all the replies, so no easy one decides it."""
    replies = [await client.chat([user(question)], 96, temperature=0) for question in _QUESTIONS]
    return {
        "questions_tok_s": sum(reply.tokens - 1 for reply in replies) / sum(reply.decode_s for reply in replies),
        "questions_checksum": zlib.crc32("".join(reply.text for reply in replies).encode()),
    }


def measure(recorder: Recorder) -> None:
    model, known = download(recorder.choices.text_model), STANDARD | {"edit": edit}
    workloads = [known[name] for name in recorder.choices.among("edit", "solo", "crowd")]
    on, off = manymodal(model), manymodal(model, "--no-speculation")
    recorder.alternate([on.contender(_ON, *workloads), off.contender(_OFF, *workloads)])


def measure_draft_model(recorder: Recorder) -> None:
    model, known = download(LARGER_MODEL), {"solo": questions, "crowd": crowd}
    workloads = [known[name] for name in recorder.choices.among(*known)]
    on, off = manymodal(model, "--draft-model", str(download(SMALLER_MODEL))), manymodal(model)
    recorder.alternate([on.contender(_DRAFTED, *workloads), off.contender(_UNDRAFTED, *workloads)])


def _identical(run: Run, figure: str, contenders: tuple[str, str] = (_ON, _OFF)) -> str:
    on, off = (run.by_round(name, figure) for name in contenders)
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


def report_draft_model(run: Run) -> str:
    targets = {"questions": Target("at least", 1.4), "crowd": Target("at least", 0.97)}
    identical = _identical(run, "questions_checksum", (_DRAFTED, _UNDRAFTED))
    return f"{compare_rates(run, _DRAFTED, _UNDRAFTED, targets)}\n\nThe answers were identical in {identical} rounds."
