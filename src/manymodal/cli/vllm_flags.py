"""What becomes of each of vLLM's flags that is not one of ours."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from manymodal.cli.terminal import CommandError

# These tune vLLM's own machinery, or switch on what is always on here.
UNNEEDED_SWITCHES = frozenset(
    f"--{name}"
    for name in """
    aggregate-engine-logging allow-deprecated-quantization async-scheduling calculate-kv-scales cudagraph-metrics
    disable-async-output-proc disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-fastapi-docs disable-frontend-multiprocessing disable-hybrid-kv-cache-manager disable-log-requests
    disable-log-stats disable-logprobs-during-spec-decoding disable-mm-preprocessor-cache
    disable-nccl-for-dp-synchronization disable-uvicorn-access-log enable-auto-tool-choice enable-chunked-prefill
    enable-dbo enable-eplb enable-expert-parallel enable-flashinfer-autotune enable-log-deltas enable-log-outputs
    enable-lora enable-mfu-metrics enable-offline-docs enable-prefix-caching enable-prompt-tokens-details
    enable-reasoning enable-request-id-headers enable-server-load-tracking enable-sleep-mode
    enable-tokenizer-info-endpoint enable-tower-connector-lora engine-use-ray fully-sharded-loras
    guided-decoding-disable-fallback interleave-mm-strings kv-cache-metrics kv-sharing-fast-prefill language-model-only
    log-error-stack multi-step-stream-outputs numa-bind ray-workers-use-nsight skip-mm-profiling specialize-active-lora
    speculative-disable-mqa-scorer trust-remote-code use-tqdm-on-load use-v2-block-manager worker-use-ray
    """.split()  # noqa: SIM905
)
UNNEEDED_WITH_A_VALUE = frozenset(
    f"--{name}"
    for name in """
    additional-config all2all-backend api-server-count attention-backend attention-config block-size
    chat-template-content-format code-revision compilation-config config-format convert decode-context-parallel-size
    disable-access-log-for-endpoints distributed-executor-backend eplb-config expert-placement-strategy
    gdn-prefill-backend guided-decoding-backend h11-max-header-count h11-max-incomplete-event-size ignore-patterns
    kernel-config kv-offloading-backend kv-offloading-size limit-mm-per-prompt linear-backend log-config-file log-level
    long-prefill-token-threshold lora-dtype lora-extra-vocab-size mamba-backend mamba-block-size mamba-cache-dtype
    mamba-cache-mode mamba-ssm-cache-dtype max-context-len-to-capture max-cpu-loras max-cudagraph-capture-size
    max-log-len max-logprobs max-long-partial-prefills max-lora-rank max-loras max-num-batched-tokens
    max-num-partial-prefills max-parallel-loading-workers max-seq-len-to-capture mm-encoder-attn-backend
    mm-encoder-tp-mode mm-processor-cache-gb mm-processor-cache-type mm-shm-cache-max-object-size-mb
    model-loader-extra-config moe-backend ngram-prompt-lookup-max ngram-prompt-lookup-min num-gpu-blocks-override
    num-lookahead-slots num-scheduler-steps num-speculative-tokens optimization-level performance-mode
    pipeline-parallel-size preemption-mode prefix-caching-hash-algo quantization-param-path reasoning-parser
    reasoning-parser-plugin runner safetensors-load-strategy scheduler-delay-factor seed show-hidden-metrics-for-version
    spec-method spec-tokens speculative-disable-by-batch-size speculative-draft-tensor-parallel-size
    speculative-max-model-len stream-interval structured-outputs-config swap-space task tokenizer-mode
    tokenizer-pool-size tokenizer-pool-type tool-call-parser tool-parser-plugin uvicorn-log-level
    """.split()  # noqa: SIM905
)
UNNEEDED_WITH_VALUES = frozenset({"--cudagraph-capture-sizes", "--cuda-graph-sizes"})

_BEHIND_A_PROXY = "A proxy in front of the server can do that"
_ON_A_CLUSTER = "Use 'manymodal cluster --replicas N' for copies of a model"
_NO_PLUGINS = "No code of vLLM's or of a checkpoint's is loaded"
_LOAD_FORMATS = ("auto", "bitsandbytes", "fastsafetensors", "gguf", "hf", "mistral", "npcache", "pt", "safetensors")
_NO_CAP_ON_FRAMES = '{"video": {"num_frames": -1}}'
# These would change a reply, or who may get one. Each has the values at which it changes nothing, and the advice.
_UNSUPPORTED: Mapping[str, tuple[tuple[str, ...], str]] = {
    "--allow-credentials": ((), _BEHIND_A_PROXY),
    "--allowed-headers": (('["*"]',), _BEHIND_A_PROXY),
    "--allowed-media-domains": ((), "Media is fetched from any public address, unless a firewall prevents it"),
    "--allowed-methods": (('["*"]',), _BEHIND_A_PROXY),
    "--cpu-offload-gb": (("0",), "Use --quantization to fit a model that is too large"),
    "--data-parallel-size": (("1",), _ON_A_CLUSTER),
    "--default-mm-loras": ((), "A request picks an adapter by its name"),
    "--disable-sliding-window": ((), "Set --max-model-len to the window's size"),
    "--enable-force-include-usage": ((), "Send stream_options.include_usage in each request"),
    "--enable-prompt-embeds": ((), "A prompt is text or token ids"),
    "--headless": ((), _ON_A_CLUSTER),
    "--hf-config-path": ((), "Use --hf-overrides"),
    "--kv-transfer-config": ((), "Each model keeps its own KV cache"),
    "--load-format": (_LOAD_FORMATS, "The files show their own format"),
    "--logits-processors": ((), _NO_PLUGINS),
    "--logprobs-mode": (("raw_logprobs",), "Logprobs are those of the model, before sampling changes them"),
    "--media-io-kwargs": (("{}", _NO_CAP_ON_FRAMES), "Set a video's fps in each request"),
    "--middleware": ((), _BEHIND_A_PROXY),
    "--nnodes": (("1",), _ON_A_CLUSTER),
    "--override-pooler-config": (("{}",), "Pooling is read from the checkpoint's sentence-transformers files"),
    "--otlp-traces-endpoint": ((), "Read /metrics, or the log's line for each request"),
    "--pooler-config": (("{}",), "Pooling is read from the checkpoint's sentence-transformers files"),
    "--response-role": (("assistant",), "A reply's role is always assistant"),
    "--return-tokens-as-token-ids": ((), "Send return_token_ids in each request"),
    "--root-path": (("", "/"), _BEHIND_A_PROXY),
    "--scheduling-policy": (("fcfs",), "Requests are served in the order of their arrival"),
    "--skip-tokenizer-init": ((), "A prompt may be token ids without it"),
    "--ssl-ca-certs": ((), _BEHIND_A_PROXY),
    "--ssl-cert-reqs": (("0",), _BEHIND_A_PROXY),
    "--ssl-ciphers": ((), _BEHIND_A_PROXY),
    "--tokenizer-revision": (("main",), "Download that revision, and give its folder to --tokenizer"),
    "--trust-request-chat-template": ((), "Use --chat-template"),
    "--uds": ((), "Use --host and --port"),
    "--worker-extension-cls": ((), _NO_PLUGINS),
}

SHORT_NAMES = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}

_OUR_QUANTIZATION = {"awq_marlin": "awq", "gptq_marlin": "gptq", "bitsandbytes": "bnb-4bit"}
_STORED_FORMATS = ("compressed-tensors", "gguf", "moe_wna16", "mxfp4", "none", "None")  # a checkpoint names its own
_NEUTRAL_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def json_value(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{flag} must hold JSON, in single quotes for the shell: {error}.") from None


def json_object(flag: str, text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(flag, text), dict):
        raise CommandError(f'{flag} must hold a JSON object, such as {{"key": 1}}.')
    return value


def _quantization(method: str) -> list[str]:
    return [] if method in _STORED_FORMATS else ["--quantization", _OUR_QUANTIZATION.get(method, method)]


def _kv_cache_dtype(dtype: str) -> list[str]:
    """int8 cannot stand in for fp8, since it would rule out the vllm engine, and -tp with it."""
    return [] if dtype.startswith("fp8") or dtype in ("bfloat16", "float16") else ["--kv-cache-dtype", dtype]


def _draft_model(model: str) -> list[str]:
    return [] if model.strip("[]") == "ngram" else ["--draft-model", model]


def _speculative_config(text: str) -> list[str]:
    config = json_object("--speculative-config", text)
    is_a_whole_model = config.get("method") in (None, "draft_model") and config.get("model")
    return _draft_model(str(config["model"])) if is_a_whole_model else []


def _generation_config(source: str) -> list[str]:
    if source not in ("auto", "vllm"):
        raise CommandError("--generation-config takes auto or vllm. Give other values to --override-generation-config.")
    return ["--override-generation-config", json.dumps(_NEUTRAL_SAMPLING)] if source == "vllm" else []


def _processor_options(text: str) -> list[str]:
    return [f"--model-option={key}={value}" for key, value in json_object("--mm-processor-kwargs", text).items()]


def _override(flag: str, key: str) -> Callable[[str], list[str]]:
    return lambda text: ["--hf-overrides", json.dumps({key: json_value(flag, text)})]


# From a flag's value to our words for it. There are none for a value that is not needed.
TRANSLATIONS: Mapping[str, Callable[[str], list[str]]] = {
    "--generation-config": _generation_config,
    "--kv-cache-dtype": _kv_cache_dtype,
    "--mm-processor-kwargs": _processor_options,
    "--model-impl": lambda impl: ["--model-impl", "auto" if impl == "vllm" else impl],
    "--quantization": _quantization,
    "--rope-scaling": _override("--rope-scaling", "rope_scaling"),
    "--rope-theta": _override("--rope-theta", "rope_theta"),
    "--shutdown-timeout": lambda seconds: [] if seconds == "0" else ["--drain-timeout", seconds],
    "--spec-model": _draft_model,
    "--speculative-config": _speculative_config,
    "--speculative-model": _draft_model,
}


def is_unsupported(flag: str) -> bool:
    return flag in _UNSUPPORTED


def refuse_unless_harmless(flag: str, value: str | None) -> None:
    harmless, advice = _UNSUPPORTED[flag]
    if (value and "".join(value.split())) not in ["".join(text.split()) for text in harmless]:
        only = f" It may only be {' or '.join(filter(None, harmless))}." if harmless else ""
        raise CommandError(f"vLLM's {flag} is not supported.{only} {advice}.")
