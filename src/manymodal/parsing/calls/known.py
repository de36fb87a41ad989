"""The syntaxes that cannot be read off a template."""

from dataclasses import replace

from manymodal.core.call_syntax import NAME, CallSyntax, PairSyntax
from manymodal.core.request import Chat
from manymodal.parsing.calls import harmony, react

_JSON_HEAD = f'{{"name": "{NAME}", "arguments": '
_PYTHON = PairSyntax(key_opener="", value_opener="=", value_closer="", joiner=", ", quote='"')


def json_between(opener: str, closer: str) -> CallSyntax:
    tail = f"}}\n{closer}" if closer else "}"
    return CallSyntax(f"{opener}\n", _JSON_HEAD, tail, separator=f"\n{opener}\n", trigger=opener)


def guessed_between(opener: str, closer: str, *, is_list: bool) -> CallSyntax:
    """When only the markers are known. One spelling is asked for and enforced, and the other usual ones are read."""
    single = json_between(opener, closer)
    listed = CallSyntax(f"{opener}[", _JSON_HEAD, "}", ", ", f"]{closer}", trigger=opener)
    python_list = replace(listed, head=f"{NAME}(", tail=")", pairs=_PYTHON)
    python = replace(python_list, opener=opener, separator="\n", closer=closer)
    first, second = (listed, single) if is_list else (single, listed)
    return replace(first, variants=(second, python_list, python))


# What our own instruction asks of a model that has no syntax.
FALLBACK = json_between("<tool_call>", "</tool_call>")

HARMONY = CallSyntax(
    "", harmony.HEADS[0], other_heads=harmony.HEADS[1:], answer_lead_in=harmony.FINAL, layout="harmony"
)

_ANSWERING = f"I now know the final answer{react.FINAL} "
REACT = CallSyntax(
    react.ACTION,
    f" {NAME}{react.INPUT} ",
    separator=react.ACTION,
    trigger=react.ACTION,
    lead_in=f"{react.THOUGHT} ",
    answer_lead_in=f"{react.THOUGHT} {_ANSWERING}",
    layout="react",
)
# After an observation the prompt has begun the next thought, and the reply resumes it.
RESUMED_REACT = replace(REACT, lead_in=" ", answer_lead_in=f" {_ANSWERING}", layout="resumed react")


def react_for(chat: Chat) -> CallSyntax:
    return RESUMED_REACT if chat.messages[-1].role == "tool" else REACT
