"""Other servers' request fields: those that are ours by another name, and those that cannot be honoured."""

from collections.abc import Collection, Mapping
from typing import Any

from manymodal.core.errors import Unsupported

_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "num_predict"),
    ("min_tokens", "min_new_tokens"),
    ("repetition_penalty", "repeat_penalty"),
    ("stop", "stop_sequences"),
)

# Each would change the answer, except at these values, which front ends send for a sampler that is switched off.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    # OpenAI's and Anthropic's
    "audio": (),
    "modalities": (["text"],),
    "moderation": (),
    "web_search_options": (),
    "background": (False,),
    "conversation": (),
    "mcp_servers": (),
    "container": (),
    # vLLM's
    "documents": (),
    "guided_whitespace_pattern": ("",),
    "structural_tag": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "prompt_embeds": (),
    "logits_processors": (),
    "logprob_token_ids": (),
    "return_tokens_as_token_ids": (False,),
    "return_prompt_text": (False,),
    "repetition_detection": ({},),
    "media_io_kwargs": ({},),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp's
    "grammar": ("",),
    "json_schema": ({},),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "mirostat": (0,),
    "dynatemp_range": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "adaptive_target": (-1,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "lora": (),
    # transformers' and text-generation-webui's
    "num_beams": (1,),
    "no_repeat_ngram_size": (0,),
    "min_length": (0,),
    "min_new_tokens": (0,),
    "penalty_alpha": (0,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "tfs": (1,),
    "top_a": (0,),
    "mirostat_mode": (0,),
    "smoothing_factor": (0,),
    "dynamic_temperature": (False,),
    "ban_eos_token": (False,),
    "banned_strings": (),
    "custom_token_bans": ("",),
    "grammar_string": ("",),
    # Declared, and so honoured, by some of the routes.
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "include_reasoning": (True,),
    "truncation": ("disabled",),
    "prompt": ("",),
    "stop": (),
    "stop_sequences": (),
    "n": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": (),
    "functions": (),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "add_special_tokens": (False,),
}
# The stretch of text that a repetition penalty covers, with the value that means all of it.
_PENALTY_WINDOWS = {"repeat_last_n": (-1,), "repetition_penalty_range": (0,)}


def with_synonyms_read(data: dict[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """A route's own name wins, if it is given too. Another that says something else is left, and may be refused."""
    for names in _SYNONYMS:
        given = [name for name in names if data.get(name) is not None]
        own = next((name for name in (*given, *names) if name in declared), None)
        if given and own:
            value = data[own if own in given else given[0]]
            data = data | {name: None for name in given if name not in declared and data[name] == value} | {own: value}
    return data | {"temperature": 0} if data.get("do_sample") is False else data


def refuse_unsupported(undeclared: Mapping[str, Any], *, penalises: bool) -> None:
    for name, value in undeclared.items():
        neutral = _UNSUPPORTED.get(name, _PENALTY_WINDOWS.get(name) if penalises else None)
        if neutral is None:
            continue
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if item is not None}
        if value != [] and value not in neutral:
            raise Unsupported(f"'{name}' would change the answer, and is not supported here.", name)
