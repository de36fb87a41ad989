from pathlib import Path

import pytest

from manymodal.config.configure import load_settings
from manymodal.core.errors import LoadError
from tests.support.http import serving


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


@pytest.mark.parametrize("size", ["8GiB", "8gb", "8 G", "8Gi", "8192mb", "8.0GB", str(8 << 30)])
def test_a_size_is_read_in_powers_of_two(config, size):
    assert load_settings({}, config(f"models: [a]\nmemory_budget: {size}")).memory_budget == 8 << 30


def test_values_are_read_as_they_were_meant(config):
    text = "api_key: 0123\nidle_timeout: 10 min\nmodels:\n\u00a0 - &a {model: \u201ca\u201d, name: 1.10, dtype: bf16}\n"
    settings = load_settings({}, config(text + "  - {<<: *a, name: no, pinned: yes, aliases: ~}"))
    assert (settings.api_key, settings.idle_timeout) == ("0123", 600)
    entries = [(entry.model, entry.name, entry.dtype, entry.pinned) for entry in settings.models]
    assert entries == [("a", "1.10", "bfloat16", False), ("a", "no", "bfloat16", True)]


@pytest.mark.parametrize("quotes", ["''", '""', "\u201c\u201d"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_quoted_value_stays_as_written(config, quotes, encoding):
    key, path = " two  words ", "/my\u00a0models/\u200ba\u00a0"
    text = f"\u200bapi_key:\u00a0{key.join(quotes)}\u00a0\r\n"
    text += f"models:\r\n\u00a0 - {path.join(quotes)}\u200b\r\n\u00a0 - b\u200b"
    settings = load_settings({}, config(text, encoding))
    assert (settings.api_key, [entry.model for entry in settings.models]) == (key, [path, "b"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_a_file_whose_encoding_would_have_to_be_guessed_is_refused(config, encoding):
    with pytest.raises(LoadError, match=r"not UTF-8 text, at position .* Save it as UTF-8"):
        load_settings({}, config("models: [gr\u00f6\u00dfe]", encoding))


@pytest.mark.parametrize("key", [" two  words ", "voil\u00e0"])
def test_a_key_opens_the_door_as_far_as_a_header_can_carry_it(scripted_model, key):
    with serving(scripted_model(), api_key=key) as api:
        offers = (key.strip(), "two words", "")
        statuses = [api.http.get("/v1/models", headers={"x-api-key": offer.encode()}).status_code for offer in offers]
    assert statuses == [200, 401, 401]


def test_a_models_own_setting_beats_the_files_but_not_a_flag(config):
    path = config("max_model_len: 3\nmax_num_seqs: 3\nmodels: [{model: a, max_model_len: 2, dtype: float16}]")
    settings = load_settings({"dtype": "float32"}, path)
    entry = settings.completed(settings.models[0])
    assert (entry.max_num_seqs, entry.max_model_len, entry.dtype) == (3, 2, "float32")


def test_a_folder_is_looked_for_beside_the_file(config, tmp_path):
    (tmp_path / "weights").mkdir()
    (entry,) = load_settings({}, config("models: [./weights]")).models
    assert (entry.served_name, entry.model) == ("./weights", str(tmp_path / "weights"))


def test_an_entrys_other_paths_are_looked_for_there_too(config, tmp_path):
    (tmp_path / "here").mkdir()
    text = "models: [{model: a, adapters: {sql-v1: here, far: org/far}, draft-model: here, tokenizer: ./here}]"
    (entry,), here = load_settings({}, config(text)).models, str(tmp_path / "here")
    assert (entry.adapters, entry.draft_model, entry.tokenizer) == ({"sql-v1": here, "far": "org/far"}, here, here)


def test_overrides_have_json_types_and_a_template_stays_as_written(config):
    overrides = "{rope_theta: 1e6, tied: False, rope_scaling: null, words: [no, '7'], A-b: {size: 8}}"
    text = f"models:\n- model: a\n  hf_overrides: {overrides}\n  chat_template: |\n    {{{{ x }}}} \n"
    (entry,) = load_settings({}, config(text)).models
    expected = {"rope_theta": 1e6, "tied": False, "rope_scaling": None, "words": ["no", "7"], "A-b": {"size": 8}}
    assert (entry.hf_overrides, entry.chat_template) == (expected, "{{ x }} \n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [a]\nmax_model_length: 3", r"daemon.yaml, line 2: max_model_length: .* mean 'max_model_len'"),
        ("models: [a]\ndtype: int4", r"line 2: dtype: .*'bfloat16'.* not 'int4'"),
        ("models:\n- model: a\n  nme: b", r"line 3: models\[0\].nme: .* mean 'name'"),
        ("models:\n- path: a", r"models\[0\].path: .* mean 'model'"),
        ("models:\n- model: a\n  temperature: 0", "belongs under a model's 'sampling:'"),
        ("models:\n- model: a\n  sampling: {top_p: 9}", r"line 3: models\[0\].sampling.top_p: .* 1, not '9'"),
        ("models: [a]\npinned: true", "belongs in a model's entry"),
        ("models:\n  a: {model: b}", "must be a list"),
        ("models: [a]\nmemory_budget: 8", "line 2: memory_budget: .* Add a unit"),
        ("models: [a]\nidle_timeout: soon", "such as 30s or 10m, not 'soon'"),
        ("models: [a]\nmodels: [b]", "line 2: 'models' is given twice"),
        ("models:\n\t- a", "line 2, .* not tabs"),
        ("```yaml\nmodels: [a]\n```", "Remove the ``` lines"),
        ("models: &loop [*loop]", "not valid YAML"),
        ("models: [{model: a, pinned: yes}, b]\nmax_loaded_models: 1", "max_loaded_models: .* at least 2"),
        ("models: [a, {model: b, aliases: a}]", "both named 'a'"),
        ("models: [a]\napi_key: #abc", "line 2: api_key is empty"),
        ("models: [a]\napi_key: ' '", "line 2: api_key: .* more than spaces"),
        ("models: [a]\napi_key: ${KEY}", "line 2: api_key: Variables are not expanded"),
        ("models: [a]\nallowed_origins: *", "in quotes"),
        ("models: [a", "not valid YAML"),
        ("- a", "keys and values"),
        ("models: [{model: a, adapters: {b: x}}, b]", "both named 'b'"),
        ("models:\n- model: a\n  adapters:\n    sql:", r"line 4: models\[0\].adapters.sql"),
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
