from pathlib import Path

import pytest

from manymodal.core.errors import LoadError
from manymodal.runtime.settings import load_settings


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "daemon.yaml").write_bytes(text.encode(encoding))
        return path

    return write


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    monkeypatch.setenv("MANYMODAL_PORT", "2")
    monkeypatch.setenv("MANYMODAL_MAX_MODEL_LEN", "2")
    settings = load_settings(
        {"port": 1, "host": None}, config("models: [a]\nport: 3\nmax-model-len: 3\nmax_num_seqs: 3")
    )
    assert (settings.port, settings.max_model_len, settings.max_num_seqs, settings.host) == (1, 2, 3, "127.0.0.1")


def test_a_model_is_served_under_its_name_or_as_typed(config):
    settings = load_settings({}, config("models: [org/a, short=org/b, {model: ./c/, name: long}]"))
    assert [(e.served_name, e.model) for e in settings.models] == [
        ("org/a", "org/a"),
        ("short", "org/b"),
        ("long", "./c/"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(config, encoding):
    settings = load_settings({}, config("models:\r\n  - a\r\nkv_cache_memory_bytes: 2GiB\r\n", encoding))
    assert (settings.models[0].model, settings.kv_cache_memory_bytes) == ("a", 2 << 30)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [a]\nmax_model_length: 3", r"daemon.yaml: 'max_model_length' .* Did you mean 'max_model_len'"),
        ("models: [a]\ndtype: int4", r"daemon.yaml: dtype: .*bfloat16"),
        ("models: [{model: a, nme: b}]", r"daemon.yaml: models.0.nme"),
        ("models: [a", "not valid YAML"),
        ("- a", "keys and values"),
        ("models: [a, a]", "both named 'a'"),
        ("", "Name a model"),
    ],
)
def test_a_bad_file_is_explained(config, text, message):
    with pytest.raises(LoadError, match=message):
        load_settings({}, config(text))


def test_a_bad_value_is_blamed_on_where_it_came_from(monkeypatch):
    with pytest.raises(LoadError, match=r"^--max-num-seqs"):
        load_settings({"models": ["a"], "max_num_seqs": 0})
    monkeypatch.setenv("MANYMODAL_PORT", "high")
    with pytest.raises(LoadError, match=r"^MANYMODAL_PORT"):
        load_settings({"models": ["a"]})


def test_the_example_configs_load():
    paths = list((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    assert paths
    assert all(load_settings({}, path).models for path in paths)
