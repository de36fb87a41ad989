"""vLLM's command lines, pasted as they are."""

import json
import os
import runpy
import shlex
import ssl
import subprocess
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

from manymodal.cli import daemon as daemon_module
from manymodal.cli import main, vllm_flags
from tests.daemon.test_command_line import SERVE, daemon


@pytest.fixture
def run(monkeypatch):
    """Gives the settings that the daemon would start with, or what was printed in its place."""
    started = []
    monkeypatch.setattr(main, "exit_at_signals", lambda: None)
    monkeypatch.setattr("manymodal.server.logs.start_logging", lambda _: None)
    monkeypatch.setattr(daemon_module, "run_daemon", lambda settings, *_, **__: started.append(settings))

    def run(line):
        result = CliRunner().invoke(main.app, shlex.split(line))
        assert result.exception is None or isinstance(result.exception, SystemExit), result.exception
        return started.pop() if started else result.output

    return run


def entry_of(settings):
    (entry,) = settings.models
    return settings.completed(entry)


def test_a_whole_command_line(run, caplog):
    caplog.set_level("INFO", "manymodal")
    entry = entry_of(
        run("""serve --model org/base --served-model-name main gpt-4o -tp 2 --dtype half --max_model_len=32k -O3
        --enable-lora --lora-modules sql-v1=./sql '{"name": "chat", "path": "org/chat", "base_model_name": "x"}'
        --tool-call-parser hermes --trust-remote-code --no-enable-prefix-caching --limit-mm-per-prompt.video 0
        --tokenizer org/words --chat-template ./chat.jinja --hf-overrides '{"a": {"b": 1}}' -dp 1 -q awq_marlin
        --speculative-config '{"model": "org/small", "num_speculative_tokens": 5}' --no-enforce-eager""")
    )
    assert (entry.model, entry.name, entry.aliases) == ("org/base", "main", ["gpt-4o"])
    assert (entry.tensor_parallel_size, entry.dtype, entry.max_model_len) == (2, "float16", 32_000)
    assert (entry.adapters, entry.draft_model) == ({"sql-v1": "./sql", "chat": "org/chat"}, "org/small")
    assert (entry.tokenizer, entry.chat_template, entry.quantization) == ("org/words", "./chat.jinja", "awq")
    assert entry.hf_overrides == {"a": {"b": 1}} and entry.preload
    (line,) = caplog.messages
    assert all(flag in line for flag in ("--tool-call-parser", "--no-enable-prefix-caching", "--limit-mm-per-prompt"))
    assert "never run" in line and "--dtype" not in line


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--max-model-len 32K", "max_model_len", 32_768),
        ("--max-model-len 8.2k", "max_model_len", 8200),
        ("--max-model-len -1", "max_model_len", None),
        ("--max-model-len auto", "max_model_len", None),
        ("-tp=4", "tensor_parallel_size", 4),
        ("--quantization compressed-tensors", "quantization", None),
        ("--hf-overrides.a.b_c 1e6 --hf-overrides.d+ x,y", "hf_overrides", {"a": {"b_c": 1e6}, "d": ["x", "y"]}),
        (
            """--rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}'""",
            "hf_overrides",
            {"rope_scaling": {"factor": 4}, "a": 1},
        ),
        ("""--mm-processor-kwargs '{"max_pixels": 800}'""", "options", {"max_pixels": "800"}),
        ("""--speculative-config '{"method": "eagle3", "model": "org/head"}'""", "draft_model", None),
        ("--tokenizer_mode mistral --config_format mistral --load_format mistral", "model", "org/base"),
        ("""--media-io-kwargs '{"video":{"num_frames":-1}}' --allowed-methods '["*"]'""", "model", "org/base"),
        ("--kv-cache-dtype fp8_e4m3 --worker-use-ray", "kv_cache_dtype", "auto"),
        ("--kv-cache-dtype int8", "kv_cache_dtype", "int8"),
        ("""--default-chat-template-kwargs '{"thinking": false}'""", "chat_template_kwargs", {"thinking": False}),
        ("--revision --trust_remote_code", "revision", "--trust_remote_code"),
        ("--cudagraph-capture-sizes 1 2 4 --lora-modules a=b --lora-modules c=d=e", "adapters", {"a": "b", "c": "d=e"}),
    ],
)
def test_a_flag_is_read_as_vllm_reads_it(run, flags, key, value):
    assert getattr(entry_of(run(f"serve org/base {flags}")), key) == value


def test_sampling_defaults_and_the_download_folder(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", "restored afterwards")
    overrides = json.dumps({"temperature": 0.5, "max_new_tokens": 9})
    flags = f"--override-generation-config '{overrides}' --generation-config vllm --download-dir {tmp_path}"
    sampling = entry_of(run(f"serve org/base {flags}")).sampling
    assert (sampling.temperature, sampling.top_p, sampling.max_tokens) == (0.5, 1, 9)
    assert os.environ["HF_HUB_CACHE"] == str(tmp_path)


def test_a_key_that_only_vllm_reads_is_warned_of(run, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert run("serve a --api-key secret").api_key and not caplog.messages
    assert not run("serve a").api_key and "Set MANYMODAL_API_KEY" in caplog.text


def test_a_templates_variables_keep_their_names_and_types_in_a_file(run, tmp_path):
    (path := tmp_path / "one.yaml").write_text("models: [{model: a, chat-template-kwargs: {think: false, a-b: '1'}}]")
    assert entry_of(run(f"serve --config {path}")).chat_template_kwargs == {"think": False, "a-b": "1"}


def test_flags_for_one_model_add_to_its_entry_in_a_file(run, tmp_path):
    (path := tmp_path / "one.yaml").write_text("models: [{model: a, adapters: {old: x}, max_model_len: 9}]")
    entry = entry_of(run(f"serve --config {path} --lora-modules new=y"))
    assert (entry.adapters, entry.max_model_len) == ({"old": "x", "new": "y"}, 9)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a b --served-model-name c", "--served-model-name is for one model, but 2"),
        ("a --lora-modules ./sql", "takes NAME=PATH"),
        ("a --lora-modules x=1 x=2", "'x' twice"),
        ("a --lora-modules a=./sql", "both named 'a'"),
        ("a --hf-overrides {a:1}", "--hf-overrides must hold JSON"),
        ("a --hf-overrides [1]", "a JSON object"),
        ("""a --override-generation-config '{"temperature": 9}'""", "--override-generation-config: temperature"),
        ("a -dp 4", "manymodal cluster"),
        ("a --ssl-ca-certs ca.pem", "--ssl-ca-certs is not supported"),
        ("a --load-format dummy", "may only be auto"),
        ("a --tool-call-parser", "needs a value"),
        ("a --enable-prefix-cachin", "No such option"),
        ("a --dtype int3", "--dtype"),
        ("a --max-model-len 32kb", "--max-model-len"),
        ("a --ssl-certfile absent.pem", "--ssl-certfile"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, line, message):
    assert message in run(f"serve {line}")


def test_help_leaves_out_what_is_not_needed_and_the_version_is_shown(run):
    words = set(run("serve --help").split())
    assert "--served-model-name" in words
    assert not words & (vllm_flags.UNNEEDED_SWITCHES | vllm_flags.UNNEEDED_WITH_A_VALUE)
    assert run("--version") == run("serve --version") == f"manymodal {version('manymodal')}\n"


def certify(folder, name, *options):
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 2"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names, *(options or ["-nodes"])], check=True, capture_output=True)
    return key, certificate


def test_a_bad_certificate_is_explained_before_anything_loads(run, tmp_path):
    (key, certificate), (other, _) = certify(tmp_path, "a"), certify(tmp_path, "b")
    locked, its_certificate = certify(tmp_path, "c", "-passout", "pass:secret")
    assert "needs --ssl-certfile" in run(f"serve a --ssl-keyfile {key}")
    assert "not that of the certificate" in run(f"serve a --ssl-keyfile {other} --ssl-certfile {certificate}")
    assert "PEM" in run(f"serve a --ssl-keyfile {certificate} --ssl-certfile {key}")
    assert "encrypted" in run(f"serve a --ssl-keyfile {locked} --ssl-certfile {its_certificate}")


def test_https_streams_and_passes_the_images_health_check(tiny_text, tmp_path, monkeypatch):
    key, certificate = certify(tmp_path, "server")
    flags = f"--model {tiny_text} --served-model-name a b --ssl-keyfile {key} --ssl-certfile {certificate} --port 0"
    with daemon([*SERVE, *flags.split(), "--enable-prefix-caching"]) as (_, printed):
        assert printed.count("--enable-prefix-caching") == 1
        url = httpx.URL(printed.partition("is serving at ")[2].split()[0])
        body = {"model": "b", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "stream": True}
        trusting = ssl.create_default_context(cafile=certificate)
        reply = httpx.post(f"{url}/chat/completions", json=body, verify=trusting, trust_env=False, timeout=60)
        assert url.scheme == "https" and reply.text.strip().endswith("[DONE]")
        monkeypatch.setenv("MANYMODAL_PORT", str(url.port))
        assert "https://" in CliRunner().invoke(main.app, ["models"]).output
        with pytest.raises(SystemExit) as health:
            runpy.run_path(str(Path(__file__).parents[2] / "docker" / "healthcheck.py"))
        assert not health.value.code
