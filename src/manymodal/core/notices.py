"""What was accepted but not taken as it was sent. A reply names each of these in a header."""

from typing import Literal, NamedTuple

NoticeKind = Literal[
    "ignored-tools",  # tools that only a provider can run
    "unenforced",  # the keywords of a schema that decoding does not hold the model to
    "unseen",  # parts of the history that the model gets only a note about
    "truncated",  # input that was cut, because the client or the model's own rules say so
    "untranscribed",  # stretches of speech on which the model failed
]


class Notice(NamedTuple):
    kind: NoticeKind
    subject: str  # a few words, such as a place in the request
