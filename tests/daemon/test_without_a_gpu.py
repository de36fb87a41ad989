"""What start-up says and does when the GPU cannot be used. The driver is a small library built here."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from manymodal.cluster.entries import cluster_entries
from manymodal.config.configure import load_settings
from manymodal.core.errors import LoadError
from manymodal.loading import cuda_fault, hardware, hub
from manymodal.loading.gpu_check import check_gpu
from manymodal.loading.source import load_model

ROOT = Path(__file__).parents[2]
DRIVER = """
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuGetErrorString(int status, const char **text) { *text = "system not yet initialized"; return 0; }
"""
RELEASE = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.127.05  Tue Oct 8 03:22:07 UTC 2024\nGCC version: 12.2.0"


@pytest.fixture(autouse=True)
def bare_host(monkeypatch, tmp_path):
    """A CUDA build of PyTorch, on a machine with no card and no driver."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(cuda_fault, "_DRIVER_LIBRARY", str(tmp_path / "libcuda.so.1"))
    monkeypatch.setattr(cuda_fault, "_DRIVER_VERSION_FILE", tmp_path / "version")
    monkeypatch.setattr(cuda_fault, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cuda_fault, "_CONTAINER_MARKS", [tmp_path / ".dockerenv"])
    for name in ("KUBERNETES_SERVICE_HOST", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def install_driver(tmp_path):
    def install(version, status=0):
        if not shutil.which("cc"):
            pytest.skip("there is no C compiler")
        command = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", f"-DSTATUS={status}", "-xc", "-"]
        subprocess.run([*command, "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)

    return install


@pytest.fixture
def settings_of(tmp_path):
    def read(text, **flags):
        (config := tmp_path / "daemon.yaml").write_text(text)
        return load_settings(flags, config)

    return read


def refusal():
    with pytest.raises(LoadError, match=r"^--device cuda cannot be used") as raised:
        hardware.choose_device("cuda")
    return str(raised.value)


def test_a_missing_driver_is_told_from_a_gpu_that_was_not_given(tmp_path, monkeypatch):
    assert "No NVIDIA driver is installed" in refusal() and "driver 580 or newer" in refusal()
    (tmp_path / ".dockerenv").touch()
    assert "No GPU was given to the container. Run it with --gpus" in refusal()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes")
    assert "nvidia.com/gpu" in refusal()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in refusal()


def test_an_old_driver_is_named_with_the_one_needed(install_driver, tmp_path):
    install_driver(12040)
    assert "driver is for CUDA 12.4." in refusal()
    (tmp_path / "version").write_text(RELEASE)
    for expected in ("version 550.127.05, for CUDA 12.4", "driver 580 or newer", "CUDA_VERSION=12.6"):
        assert expected in refusal()


def test_a_driver_of_the_same_major_version_is_not_blamed(install_driver, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    install_driver(12040, status=100)
    assert "finds no GPU" in refusal()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in refusal()


def test_another_failure_is_given_in_the_drivers_words(install_driver):
    install_driver(13000, status=802)
    assert "error 802: system not yet initialized" in refusal()


@pytest.mark.parametrize(
    ("gpus", "built", "advice"),
    [
        ([(7, 0)], ["sm_75", "sm_120", "compute_120"], "an older CUDA"),
        ([(12, 0)], ["sm_80", "sm_90a"], "a newer CUDA"),
        ([(8, 9)], ["sm_86", "sm_90"], None),
        ([(12, 0)], ["sm_90", "compute_90"], None),
        ([(6, 1), (10, 0)], ["sm_75", "sm_100"], None),
    ],
)
def test_a_gpu_must_be_one_that_pytorch_has_kernels_for(monkeypatch, gpus, built, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "card")
    assert hardware.choose_device("auto").type == ("cpu" if advice else "cuda")
    assert advice is None or advice in refusal()


def test_auto_warns_only_where_there_is_a_gpu(settings_of, tmp_path, caplog):
    settings = settings_of("models: [a]")
    (card := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    for vendor, kind in itertools.product(["0x8086", "0x10de"], ["0x060400", "0x030200"]):
        assert not caplog.text
        (card / "vendor").write_text(vendor)
        (card / "class").write_text(kind)
        check_gpu(settings.models, settings)
    assert "takes the CPU. No NVIDIA driver" in caplog.text


@pytest.mark.parametrize(
    ("is_required", "text", "flags", "refused"),
    [
        (True, "models: [a]", {}, "a"),
        (True, "models: [a]", {"device": "auto"}, "a"),
        (True, "models: [{model: a, device: cpu}, b]", {}, "b"),
        (True, "models: [a]", {"device": "cpu"}, None),
        (True, "models: [a]\ndevice: cpu", {}, None),
        (True, "models: [{model: a, device: cpu}]", {}, None),
        (False, "models: [a]", {}, None),
        (False, "models: [a, b]", {"device": "cuda:1"}, "a"),
        (False, "models: [{model: a, device: cuda}, b]", {}, None),
    ],
)
def test_which_settings_stop_start_up(settings_of, monkeypatch, is_required, text, flags, refused):
    monkeypatch.setenv("MANYMODAL_REQUIRE_GPU", str(int(is_required)))
    settings = settings_of(text, **flags)
    if refused:
        with pytest.raises(LoadError, match=f"^{refused} needs a GPU. No NVIDIA driver.*--device cpu"):
            check_gpu(settings.models, settings)
    else:
        check_gpu(settings.models, settings)


def test_the_library_is_refused_before_any_download(settings_of, monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", lambda *_, **__: pytest.fail("a download began"))
    settings = settings_of("models: [org/model]\ndevice: cuda")
    with pytest.raises(LoadError, match="needs a GPU"):
        load_model(settings.models[0], settings)


@pytest.mark.parametrize("command", ["serve", pytest.param("cluster", marks=pytest.mark.slow)])
def test_the_cuda_images_commands_stop_before_they_look_for_the_model(command):
    assert "MANYMODAL_REQUIRE_GPU=1" in (ROOT / "docker/Dockerfile").read_text().partition("runtime AS cuda")[2]
    environment = os.environ | {"MANYMODAL_REQUIRE_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, "-m", "manymodal", command, "org/absent", "--offline", "--port", "0"]
    result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("Error: org/absent needs a GPU.")


@pytest.mark.slow
def test_on_a_cluster_a_required_gpu_is_waited_for_unless_the_entry_wants_none(settings_of, monkeypatch, caplog):
    from manymodal.cluster import application

    monkeypatch.setattr(application.ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
    settings = settings_of("require_gpu: true\nmodels: [a, {model: b, gpus: 0}, {model: c, device: cpu}]")
    entries = cluster_entries(settings)
    assert [application._resources(entry, settings, 3).get("num_gpus", 0) for entry in entries] == [1, 0, 0]
    assert "a waits for a node with a GPU" in caplog.text
    check_gpu(entries[1:], settings)


def run_the_install_script(folder, cuda, extras):
    """With a Python and a pip that only repeat their arguments."""
    (folder / "bin").mkdir()
    for name in ("python", "pip"):
        (folder / "bin" / name).write_text('#!/bin/sh\necho "$@"')
        (folder / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{folder}/bin:{os.defpath}", "CUDA_VERSION": cuda}
    return subprocess.run(["sh", ROOT / "docker/install.sh", folder, extras], env=environment, capture_output=True)


@pytest.mark.parametrize(
    ("cuda", "extras", "status", "expected"),
    [
        ("12.6", "ray", 0, b"--index-url https://download.pytorch.org/whl/cu126 torch torchvision"),
        ("", "vllm", 0, b".[torchvision,vllm]"),
        ("12.9", "ray,vllm", 1, b"vLLM on PyPI is built for CUDA 13"),
        ("cu126", "", 1, b"such as 12.6, not 'cu126'"),
    ],
)
def test_a_build_argument_chooses_the_cuda(tmp_path, cuda, extras, status, expected):
    result = run_the_install_script(tmp_path, cuda, extras)
    assert result.returncode == status
    assert expected in result.stdout + result.stderr
