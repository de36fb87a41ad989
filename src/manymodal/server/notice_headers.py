"""The headers that tell a client what was not taken as it was sent."""

import re
from collections.abc import Iterable
from typing import get_args

from manymodal.core.notices import Notice, NoticeKind

_PREFIX = "x-manymodal-"
DROPPED_TURNS_HEADER = f"{_PREFIX}dropped-turns"
NOTICE_HEADERS = (DROPPED_TURNS_HEADER, *(_PREFIX + kind for kind in get_args(NoticeKind)))

# Proxies allow about 4 KB for all of a reply's headers.
_VALUE_CHARACTERS = 768
_SUBJECT_CHARACTERS = 128
_UNSAFE = re.compile(r"[^ -~]|,")


def notice_headers(notices: Iterable[Notice], dropped_turns: int = 0) -> dict[str, str]:
    subjects: dict[str, dict[str, None]] = {}
    for kind, subject in notices:
        subjects.setdefault(_PREFIX + kind, {})[_UNSAFE.sub("?", subject[:_SUBJECT_CHARACTERS]).strip()] = None
    headers = {name: _listed(list(unique)) for name, unique in subjects.items()}
    return headers | ({DROPPED_TURNS_HEADER: str(dropped_turns)} if dropped_turns else {})


def _listed(subjects: list[str]) -> str:
    length = 0
    for index, subject in enumerate(subjects):
        if (length := length + len(subject) + 2) > _VALUE_CHARACTERS:
            return ", ".join([*subjects[:index], f"and {len(subjects) - index} more"])
    return ", ".join(subjects)
