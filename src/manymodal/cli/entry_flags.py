"""Turns the flags that describe one model into the keys of its entry."""

from collections.abc import Sequence
from typing import Any

from manymodal.cli.terminal import CommandError
from manymodal.cli.vllm_flags import json_object


def _adapter(text: str) -> tuple[str, str]:
    if text.lstrip().startswith("{"):
        module = json_object("--lora-modules", text)
        name, path = module.get("name"), module.get("path")
    else:
        name, _, path = text.partition("=")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise CommandError(f"--lora-modules takes NAME=PATH, or JSON with a name and a path, not '{text[:80]}'.")
    return name, path


def _adapters(texts: Sequence[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, path in map(_adapter, texts):
        if name in adapters:
            raise CommandError(f"--lora-modules names '{name}' twice. Keep one.")
        adapters[name] = path
    return adapters


def _merged(flag: str, texts: Sequence[str]) -> dict[str, Any]:
    return {key: value for text in texts for key, value in json_object(flag, text).items()}


def take_entry_flags(flags: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Removes them from `flags`. Returns the keys that each sets, by the flag, for those that were given."""
    names = flags.pop("served_model_name") or []
    sampling = _merged("--override-generation-config", flags.pop("override_generation_config") or [])
    if "max_new_tokens" in sampling:
        sampling["max_tokens"] = sampling.pop("max_new_tokens")
    variables = _merged("--default-chat-template-kwargs", flags.pop("default_chat_template_kwargs") or [])
    by_flag: dict[str, dict[str, Any]] = {
        "--served-model-name": {"name": names[0], "aliases": names[1:]} if names else {},
        "--lora-modules": {"adapters": _adapters(flags.pop("lora_modules") or [])},
        "--draft-model": {"draft_model": flags.pop("draft_model")},
        "--tokenizer": {"tokenizer": flags.pop("tokenizer")},
        "--chat-template": {"chat_template": flags.pop("chat_template")},
        "--default-chat-template-kwargs": {"chat_template_kwargs": variables},
        "--hf-overrides": {"hf_overrides": _merged("--hf-overrides", flags.pop("hf_overrides") or [])},
        "--override-generation-config": {"sampling": sampling},
    }
    return {flag: keys for flag, keys in by_flag.items() if any(value not in (None, {}) for value in keys.values())}
