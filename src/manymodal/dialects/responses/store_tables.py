"""The rows of the response store, whose layout store_file.py gives. Every call blocks, and one thread makes them."""

import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

from manymodal.dialects.responses.store_file import digest_of, open_database

_NO_LINK = b""
_CONVERSATION = """
WITH RECURSIVE walk (link, piece, depth) AS (
    SELECT link, NULL, 0 FROM responses WHERE id = ?
    UNION ALL SELECT earlier, links.piece, depth + 1 FROM walk JOIN links ON digest = link WHERE depth < ?
) SELECT piece FROM walk ORDER BY depth DESC
"""
_UNUSED_LINK = """
SELECT earlier, piece FROM links WHERE digest = :link
AND NOT EXISTS (SELECT 1 FROM links WHERE earlier = :link) AND NOT EXISTS (SELECT 1 FROM responses WHERE link = :link)
"""
_DELETE_UNUSED_PIECE = """
DELETE FROM pieces WHERE digest = :piece
AND NOT EXISTS (SELECT 1 FROM links WHERE piece = :piece) AND NOT EXISTS (SELECT 1 FROM settings WHERE piece = :piece)
"""


class StoreTables:
    """Its size is that of the database's pages, so it counts what it holds, indexes and slack included."""

    def __init__(self, capacity: int, path: Path | None) -> None:
        self._capacity = capacity
        self._database = open_database(path, capacity)
        self._read: dict[str, None] = {}  # since the last write, which records it, so that a read waits for no disk
        with self._writing():
            self._make_room()

    def close(self) -> None:
        self._database.close()

    def add(self, response_id: str, rest: bytes, settings: Mapping[str, bytes], items: Sequence[bytes]) -> bool:
        """False if it would not fit even alone, and then nothing has made way. A file has it once this returns."""
        pieces = {content: digest_of(content) for content in (rest, *settings.values(), *items)}
        if sum(map(len, pieces)) > self._capacity:
            return False
        links = list(accumulate((pieces[item] for item in items), lambda a, b: digest_of(a + b), initial=_NO_LINK))
        with self._writing() as database:
            known = len(items)
            while known and not self._one("SELECT 1 FROM links WHERE digest = ?", links[known]):
                known -= 1
            database.executemany(
                "INSERT OR IGNORE INTO pieces VALUES (?, ?)",
                ((pieces[content], content) for content in (rest, *settings.values(), *items[known:])),
            )
            database.executemany(
                "INSERT INTO links VALUES (?, ?, ?)",
                ((links[i + 1], links[i], pieces[items[i]]) for i in range(known, len(items))),
            )
            database.executemany(
                "INSERT INTO settings VALUES (?, ?, ?)",
                ((response_id, name, pieces[content]) for name, content in settings.items()),
            )
            database.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?)", (response_id, pieces[rest], links[-1]))
            self._make_room()
            if not (fits := self._has(response_id)):
                database.rollback()
        return fits

    def delete(self, response_id: str) -> bool:
        with self._writing():
            return self._delete(response_id)

    def response(self, response_id: str, *, with_settings: bool = True) -> bytes | None:
        if not self._use(response_id):
            return None
        (rest,) = self._one("SELECT json FROM responses JOIN pieces ON digest = piece WHERE id = ?", response_id)
        query = "SELECT name, json FROM settings JOIN pieces ON digest = piece WHERE response = ?"
        settings = self._database.execute(query, (response_id,)) if with_settings else ()
        return b"".join([b"{", *(b"%s:%s," % (json.dumps(name).encode(), value) for name, value in settings), rest[1:]])

    def conversation(self, response_id: str, most: int) -> list[bytes] | None:
        """The digests of its last `most` items."""
        if not self._use(response_id):
            return None
        return [piece for (piece,) in self._database.execute(_CONVERSATION, (response_id, most)) if piece]

    def piece(self, digest: bytes) -> bytes:
        return self._one("SELECT json FROM pieces WHERE digest = ?", digest)[0]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Another server may have the same file, as one does for a moment in a rolling restart."""
        with self._database:
            self._database.execute("BEGIN")
            yield

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            query = "UPDATE responses SET used = (SELECT max(used) + 1 FROM responses) WHERE id = ?"
            database.executemany(query, zip(self._read))
            self._read.clear()
            yield database

    def _one(self, query: str, *values: object) -> tuple[Any, ...]:
        return self._database.execute(query, values).fetchone() or ()

    def _has(self, response_id: str) -> bool:
        return bool(self._one("SELECT 1 FROM responses WHERE id = ?", response_id))

    def _use(self, response_id: str) -> bool:
        if is_there := self._has(response_id):
            self._read.pop(response_id, None)
            self._read[response_id] = None
        return is_there

    def _size(self) -> int:
        pages, free, size = (self._one(f"PRAGMA {name}")[0] for name in ("page_count", "freelist_count", "page_size"))
        return (pages - free) * size

    def _make_room(self) -> None:
        while self._size() > self._capacity and (oldest := self._one("SELECT id FROM responses ORDER BY used LIMIT 1")):
            self._delete(oldest[0])

    def _delete(self, response_id: str) -> bool:
        """With all that no other response shares."""
        if not (found := self._one("SELECT piece, link FROM responses WHERE id = ?", response_id)):
            return False
        database, (rest, link) = self._database, found
        settings = database.execute("SELECT piece FROM settings WHERE response = ?", (response_id,))
        pieces = {rest, *(piece for (piece,) in settings)}
        database.execute("DELETE FROM responses WHERE id = ?", (response_id,))
        database.execute("DELETE FROM settings WHERE response = ?", (response_id,))
        while unused := database.execute(_UNUSED_LINK, {"link": link}).fetchone():
            database.execute("DELETE FROM links WHERE digest = ?", (link,))
            link, piece = unused
            pieces.add(piece)
        database.executemany(_DELETE_UNUSED_PIECE, ({"piece": piece} for piece in pieces))
        return True
