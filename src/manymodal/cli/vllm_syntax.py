"""Rewrites a command line in vLLM's syntax as one that our parser reads."""

import json
import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from manymodal.cli import vllm_flags
from manymodal.cli.terminal import CommandError

_WITH_SEVERAL_VALUES = ("--served-model-name", "--lora-modules", *vllm_flags.UNNEEDED_WITH_VALUES)


class Rewritten(NamedTuple):
    words: list[str]
    unneeded: list[str]  # the flags that were left out


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]|--$", word) is not None


def _split(word: str) -> tuple[str, list[str], str | None]:
    """--some_flag.key=value gives the flag's usual name, the keys within its JSON, and the value."""
    name, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
    flag, *keys = name.split(".")
    return vllm_flags.SHORT_NAMES.get(flag, flag.replace("_", "-")), keys, value if equals else None


def _put(into: dict[str, Any], keys: Sequence[str], text: str) -> None:
    """A key that ends in + adds to a list."""
    value: Any = text
    with suppress(ValueError):
        value = json.loads(text)
    *path, last = keys
    for key in path:
        if not isinstance(into := into.setdefault(key, {}), dict):
            raise CommandError(f"{'.'.join(keys)} is given, but {key} has a value of its own.")
    if last.endswith("+"):
        last, value = last[:-1], [*into.get(last[:-1], ()), *text.split(",")]
    into[last] = value


def _flags_and_values(words: Sequence[str], valued: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """An argument, or a flag that takes no value, comes with None."""
    left, dotted = deque(words), dict[str, dict[str, Any]]()
    while left and left[0] != "--":
        if not _is_flag(word := left.popleft()):
            yield word, None
            continue
        flag, keys, value = _split(word)
        if value is None and left and (flag in valued or (vllm_flags.is_unsupported(flag) and not _is_flag(left[0]))):
            value = left.popleft()
        if value is None and flag in valued:
            raise CommandError(f"{flag} needs a value.")
        if keys and value is not None:
            _put(dotted.setdefault(flag, {}), keys, value)
            continue
        yield flag, value
        while flag in _WITH_SEVERAL_VALUES and "=" not in word and left and not _is_flag(left[0]):
            yield flag, left.popleft()
    yield from ((flag, json.dumps(value)) for flag, value in dotted.items())


def _is_needless_switch(flag: str) -> bool:
    switched = re.sub("^--no-", "--", flag)
    return switched in vllm_flags.UNNEEDED_SWITCHES or (switched != flag and vllm_flags.is_unsupported(switched))


def rewrite(words: Sequence[str], ours_with_a_value: Collection[str]) -> Rewritten:
    unneeded_with_a_value = vllm_flags.UNNEEDED_WITH_A_VALUE | vllm_flags.UNNEEDED_WITH_VALUES
    valued = {*ours_with_a_value, *unneeded_with_a_value, *vllm_flags.TRANSLATIONS}
    kept, unneeded = list[str](), list[str]()
    for flag, value in _flags_and_values(words, valued):
        if flag in vllm_flags.TRANSLATIONS and value is not None:
            ours = vllm_flags.TRANSLATIONS[flag](value)
        elif vllm_flags.is_unsupported(flag):
            vllm_flags.refuse_unless_harmless(flag, value)
            ours = []
        elif flag in unneeded_with_a_value or _is_needless_switch(flag):
            ours = []
        else:
            ours = [flag if value is None else f"{flag}={value}"]
        kept = [*ours, *kept] if flag == "--generation-config" else [*kept, *ours]  # an override beats it
        unneeded += [] if ours else [flag]
    after_the_flags = words[words.index("--") :] if "--" in words else []
    return Rewritten([*kept, *after_the_flags], list(dict.fromkeys(unneeded)))
