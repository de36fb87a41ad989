import sys
from unittest.mock import create_autospec

import modelscope
import pytest

from manymodal.core.errors import LoadError
from manymodal.loading import hub
from tests.support.outside import SMOL_TEXT, downloaded
from tests.support.running import load


@pytest.mark.parametrize(("client", "name"), [(hub, "huggingface"), (modelscope, "modelscope")])
def test_each_hub_is_asked_for_the_revision(tiny_text, monkeypatch, client, name):
    download = create_autospec(client.snapshot_download, return_value=str(tiny_text))
    monkeypatch.setattr(client, "snapshot_download", download)
    assert load("org/name", hub=name, revision="v2", hf_token="secret").engine.name == "batched"
    assert (download.call_args.args, download.call_args.kwargs["revision"]) == (("org/name",), "v2")
    assert download.call_args.kwargs.get("token") == ("secret" if name == "huggingface" else None)


def test_offline_mode_serves_what_is_cached_and_explains_what_is_not():
    commit = downloaded(SMOL_TEXT).name
    assert load(SMOL_TEXT, offline=True, revision=commit).family.checkpoint.folder.name == commit
    with pytest.raises(LoadError, match="offline mode is on"):
        load("org/never-downloaded", offline=True)


def test_a_missing_client_and_a_folders_revision_are_explained(tiny_text, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(LoadError, match=r"pip install '\.\[modelscope\]'"):
        load("org/name", hub="modelscope")
    with pytest.raises(LoadError, match="no revisions"):
        load(tiny_text, revision="v2")
