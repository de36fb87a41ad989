"""The flags that `serve` and `cluster` share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from manymodal.cli.entry_flags import take_entry_flags
from manymodal.config.setting_values import (
    EngineName,
    HubName,
    KvCacheDtype,
    LogFormat,
    ModelImpl,
    Quantization,
)
from manymodal.core.model_name import expanded

if TYPE_CHECKING:
    from manymodal.config.settings import Settings


def read_flags(
    models: Annotated[
        list[str] | None, Argument(metavar="[[NAME=]MODEL]...", help="Hub ids, folders or GGUF files.")
    ] = None,
    model: Annotated[list[str] | None, Option("--model", metavar="MODEL", help="The same as an argument.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME...", help="What requests call the model. [default: as typed]")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, Option(metavar="NAME=PATH...", help="The model's LoRA adapters, as folders or hub ids.")
    ] = None,
    draft_model: Annotated[
        str | None, Option(envvar="MANYMODAL_DRAFT_MODEL", help="A small model that proposes the model's tokens.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(envvar="MANYMODAL_TOKENIZER", help="A folder or hub id. [default: the model's]")
    ] = None,
    chat_template: Annotated[
        str | None, Option(envvar="MANYMODAL_CHAT_TEMPLATE", help="A Jinja file, or its text. [default: the model's]")
    ] = None,
    default_chat_template_kwargs: Annotated[
        list[str] | None, Option(metavar="JSON", help="Variables for the chat template, unless a request sets them.")
    ] = None,
    hf_overrides: Annotated[
        list[str] | None, Option(metavar="JSON", help="Values that replace those in the model's config.json.")
    ] = None,
    override_generation_config: Annotated[list[str] | None, Option(hidden=True)] = None,
    download_dir: Annotated[Path | None, Option(hidden=True)] = None,
    config: Annotated[Path | None, Option(envvar="MANYMODAL_CONFIG", help="A YAML file of these settings.")] = None,
    host: Annotated[str | None, Option(help="The address to listen on. [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(help="0 takes any free port. [default: 8000]")] = None,
    api_key: Annotated[str | None, Option(help="Require this bearer key on all but /health and the page at /.")] = None,
    admin_key: Annotated[str | None, Option(help="The key for /admin, which lets the catalog be changed.")] = None,
    ssl_certfile: Annotated[Path | None, Option(help="Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, Option(help="The certificate's key, if it is not in the same file.")] = None,
    memory_budget: Annotated[
        str | None, Option(help="For all weights and KV caches, such as 8GiB. [default: 90% of free memory]")
    ] = None,
    max_loaded_models: Annotated[int | None, Option(help="Models in memory at once. [default: all that fit]")] = None,
    idle_timeout: Annotated[str | None, Option(help="Unload a model unused for this long, such as 10m.")] = None,
    engine: Annotated[EngineName | None, Option(help="auto takes vllm on a GPU, or else batched.")] = None,
    model_impl: Annotated[
        ModelImpl | None, Option(help="transformers makes the batched engine run its layers, not ours.")
    ] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:1 and so on.")] = None,
    dtype: Annotated[str | None, Option(help="float32, bfloat16 or float16. auto follows the checkpoint.")] = None,
    quantization: Annotated[
        Quantization | None,
        Option(help="int8 and int4 are the fast ones on a CPU. A checkpoint that is stored quantized needs none."),
    ] = None,
    tensor_parallel_size: Annotated[int | None, Option(help="GPUs for each model, on the vllm engine.")] = None,
    gpu_memory_utilization: Annotated[float | None, Option(help="The share of each GPU to use. [default: 0.9]")] = None,
    enforce_eager: Annotated[
        bool | None,
        Option("--enforce-eager/--no-enforce-eager", help="Load sooner and decode more slowly, without CUDA graphs."),
    ] = None,
    hub: Annotated[HubName | None, Option(help="Where model ids are looked up. [default: huggingface]")] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    hf_token: Annotated[str | None, Option(help="For private and gated models. [default: HF_TOKEN]")] = None,
    offline: Annotated[bool | None, Option("--offline", help="Use only what has been downloaded.")] = None,
    kernels: Annotated[str | None, Option(help="auto, plain, cuda, or an instruction set such as avx2.")] = None,
    speculation: Annotated[
        bool | None,
        Option("--speculation/--no-speculation", help="Speculative decoding, which changes no reply. [default: on]"),
    ] = None,
    max_model_len: Annotated[str | None, Option(help="The context, such as 32k. [default: the model's]")] = None,
    max_num_seqs: Annotated[int | None, Option(help="Sequences in one batch. [default: 64]")] = None,
    max_num_queued_reqs: Annotated[
        int | None, Option(help="Requests running or waiting, for each model, before a 429. [default: 1024]")
    ] = None,
    kv_cache_dtype: Annotated[
        KvCacheDtype | None, Option(help="int8 holds nearly twice the tokens, and reads a long context faster.")
    ] = None,
    kv_cache_memory_bytes: Annotated[
        str | None, Option(help="Each model's KV cache, such as 2GiB. [default: from the budget]")
    ] = None,
    request_timeout: Annotated[str | None, Option(help="The longest that a request may take. [default: 1h]")] = None,
    load_timeout: Annotated[str | None, Option(help="How long a request waits for its model. [default: 10m]")] = None,
    drain_timeout: Annotated[
        str | None, Option(help="How long running requests get at SIGTERM or an unload. [default: 20s]")
    ] = None,
    stall_timeout: Annotated[
        str | None, Option(help="Time without progress before a model's requests fail. [default: 10m]")
    ] = None,
    exit_on_stall: Annotated[
        bool | None,
        Option("--exit-on-stall/--no-exit-on-stall", help="Exit with status 1 after --stall-timeout, to be restarted."),
    ] = None,
    response_store_bytes: Annotated[str | None, Option(help="Room for stored /v1/responses. [default: 256MiB]")] = None,
    response_store_file: Annotated[
        Path | None, Option(help="An SQLite file that keeps stored responses across restarts. [default: memory]")
    ] = None,
    log_format: Annotated[LogFormat | None, Option(help="[default: text]")] = None,
    enable_log_requests: Annotated[
        bool | None,
        Option("--enable-log-requests/--no-enable-log-requests", help="Log request bodies, prompts and all."),
    ] = None,
    allowed_origins: Annotated[
        str | None, Option(help="Web origins that CORS admits, with commas between, or *. [default: none]")
    ] = None,
    allow_private_media: Annotated[
        bool | None, Option("--allow-private-media", help="Fetch image URLs on private and loopback addresses too.")
    ] = None,
    allowed_local_media_path: Annotated[
        Path | None, Option(help="A folder whose files requests may name as media, by file:// URL or path.")
    ] = None,
    model_options: Annotated[
        list[str] | None,
        Option("--model-option", metavar="KEY=VALUE", help="An option of the models' family, such as max_pixels."),
    ] = None,
    **more: Any,
) -> "Settings":
    flags = dict(locals(), models=[*(models or ()), *(model or ())] or None, **more)
    del flags["config"], flags["more"], flags["model"], flags["download_dir"]
    if download_dir:
        os.environ["HF_HUB_CACHE"] = str(expanded(download_dir).absolute())
    flags["model_options"] = dict(option.partition("=")[::2] for option in model_options) if model_options else None
    from manymodal.config.configure import load_settings  # after locals() has been read

    entry_flags = take_entry_flags(flags)
    return load_settings(flags, config, entry_flags)
