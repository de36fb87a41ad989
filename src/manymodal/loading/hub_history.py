"""The commits that a branch has had in Hugging Face's cache, which itself remembers only the last.

Fetching any file moves a branch there. Its weights may then be under an earlier commit, but not under just any.
"""

import contextlib
import json
import secrets
import threading
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

_FILE = "manymodal-history-v1.json"  # each branch's or tag's commits, the newest first
_WRITING = threading.Lock()


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and REGEX_COMMIT_HASH.fullmatch(revision) is not None


class History:
    def __init__(self, repository: str, revision: str | None) -> None:
        name = repo_folder_name(repo_id=repository, repo_type="model")
        self._folder = Path(constants.HF_HUB_CACHE).expanduser() / name
        self._revision = revision or constants.DEFAULT_REVISION

    def commits(self) -> list[str]:
        """Those of which something is cached, the newest first."""
        known = [self._revision] if is_commit(self._revision) else [self._last(), *self._read().get(self._revision, ())]
        return [c for c in dict.fromkeys(filter(is_commit, known)) if (self._folder / "snapshots" / c).is_dir()]

    def note(self) -> None:
        """Call before and after anything that may move the branch, which other programs do too."""
        with _WRITING, contextlib.suppress(OSError):  # the cache may be read-only
            branches, commits = self._read(), self.commits()
            if not is_commit(self._revision) and commits != branches.get(self._revision, []):
                unfinished = self._folder / f"{_FILE}.{secrets.token_hex(8)}"
                unfinished.write_text(json.dumps(branches | {self._revision: commits}))
                unfinished.replace(self._folder / _FILE)

    def _last(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return (self._folder / "refs" / self._revision).read_text().strip()
        return ""

    def _read(self) -> dict[str, list[str]]:
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
            return {name: list(commits) for name, commits in json.loads((self._folder / _FILE).read_bytes()).items()}
        return {}
