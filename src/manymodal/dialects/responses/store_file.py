"""Opens the SQLite database of stored responses, in memory or in a file. A file that is not sound is left as it is."""

import hashlib
import logging
import os
import sqlite3
import stat
import struct
from pathlib import Path

from manymodal.core.errors import LoadError

log = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"mmRS")
_HEADER = struct.Struct(">16s44xI4xI")  # SQLite's own: its name, user_version and application_id
_SQLITE = b"SQLite format 3\0"

# All content is JSON as the Responses API spells it, kept once under its digest. A conversation is a list of links,
# named by its last. A link's digest is that of `earlier` and `piece` joined, so conversations share their beginnings.
# A response is the object in its `piece`, together with its `settings`: the fields that turns tend to repeat.
_SCHEMA = """
CREATE TABLE pieces (digest BLOB PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE links (digest BLOB PRIMARY KEY, earlier BLOB NOT NULL, piece BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE responses (used INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, piece BLOB NOT NULL, link BLOB NOT NULL);
CREATE TABLE settings (response TEXT, name TEXT, piece BLOB NOT NULL, PRIMARY KEY (response, name)) WITHOUT ROWID;
CREATE INDEX links_by_earlier ON links (earlier);
CREATE INDEX links_by_piece ON links (piece);
CREATE INDEX responses_by_link ON responses (link);
CREATE INDEX settings_by_piece ON settings (piece);
"""
_BROKEN_ROWS = """
SELECT 1 FROM pieces WHERE digest != digest_of(json)
UNION ALL SELECT 1
    FROM (SELECT piece FROM links UNION ALL SELECT piece FROM responses UNION ALL SELECT piece FROM settings)
    WHERE piece NOT IN (SELECT digest FROM pieces)
UNION ALL SELECT 1 FROM (SELECT earlier AS link FROM links UNION ALL SELECT link FROM responses)
    WHERE link != x'' AND link NOT IN (SELECT digest FROM links)
"""


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def open_database(path: Path | None, capacity: int) -> sqlite3.Connection:
    if path is None:
        return _prepared(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False), capacity)
    try:
        _check_header(path)
        database = sqlite3.connect(path.absolute(), isolation_level=None, check_same_thread=False)
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise _unusable(path, f"cannot be opened: {reason}", "Name a file in a folder that can be written") from error
    try:
        database.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON")
        _check_content(database)
        return _prepared(database, capacity)
    except sqlite3.Error as error:
        database.close()
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_FULL")):
            raise _unusable(path, f"cannot be written: {error}", "Its folder must be writable too") from error
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            raise _unusable(path, "is locked by another program", "Stop that, or name another file") from error
        raise _unusable(path, f"is damaged: {error}", "Restore it from a copy, or move it away") from error


def _unusable(path: Path, fault: str, fix: str) -> LoadError:
    return LoadError(f"The response store {path} {fault}. {fix} (--response-store-file).")


def _check_header(path: Path) -> None:
    """Read without SQLite, which would replay another program's journal into its file."""
    if path.exists() and not path.is_file():
        raise _unusable(path, "is not a file", "Name a file")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        header = file.read(_HEADER.size)
    if not header:
        return path.chmod(0o600)  # SQLite gives its journal the same
    name, version, application = _HEADER.unpack(header.ljust(_HEADER.size))
    if (name, application) != (_SQLITE, _APPLICATION_ID):
        raise _unusable(path, "is not a file that manymodal wrote, or is damaged", "Name another")
    if version != _FORMAT_VERSION:
        fault = f"has format version {version}, and this release reads version {_FORMAT_VERSION}"
        raise _unusable(path, fault, "Upgrade manymodal, or name another file")
    if path.stat().st_mode & stat.S_IROTH:
        log.warning("Every user may read the conversations in %s. To prevent that: chmod 600", path)


def _is_empty(database: sqlite3.Connection) -> bool:
    return not database.execute("PRAGMA application_id").fetchone()[0]


def _check_content(database: sqlite3.Connection) -> None:
    if _is_empty(database):
        return
    if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    database.create_function("digest_of", 1, digest_of)
    if database.execute(_BROKEN_ROWS).fetchone():
        raise sqlite3.DatabaseError("part of a conversation is missing or has changed")


def _prepared(database: sqlite3.Connection, capacity: int) -> sqlite3.Connection:
    database.execute("PRAGMA temp_store = MEMORY")
    if _is_empty(database):
        page_size = 4096 if capacity >= 1 << 20 else 512  # even an empty table takes a page
        database.executescript(
            f"PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = FULL; BEGIN; {_SCHEMA}"
            f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {_FORMAT_VERSION}; COMMIT"
        )
    else:  # to find out now whether it can be written
        database.executescript(f"BEGIN; PRAGMA user_version = {_FORMAT_VERSION}; ROLLBACK")
    return database
