"""Judges a checkpoint that comes with code. That is never run, so transformers' class must compute the same."""

import re
from collections.abc import Mapping

from tokenizers import processors
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.tokenizing.tokenizer import Tokenizer

_NEVER_RUN = "code that comes with a checkpoint is never run."
# By model type, what its classes' names began with before transformers adopted them.
_FORMER_NAMES = {"gte": "New", "jina_embeddings_v3": "XLMRoberta"}
_UNMASKS = re.compile(r"\bis_causal\b[^=\n]*=\s*False")


def check_own_code(checkpoint: Checkpoint, auto_class: str, stock_names: Mapping[str, str]) -> None:
    """`stock_names` has transformers' class for each model type, for that auto class."""
    if not (reference := checkpoint.config.get("auto_map", {}).get(auto_class)):
        return
    module, _, name = str(reference).rpartition(".")
    model_type = checkpoint.model_type
    if name != stock_names.get(model_type) and not name.startswith(_FORMER_NAMES.get(model_type) or ()):
        raise LoadError(f"It is computed by its own class {name}, which transformers lacks, and {_NEVER_RUN}")
    is_decoder = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_decoder and "is_causal" not in checkpoint.config and _may_attend_both_ways(checkpoint, module):
        raise LoadError(
            f"Its own {name} may attend in both directions, but config.json does not say so, and {_NEVER_RUN} "
            """Say which it does, as in --hf-overrides '{"is_causal": false}'."""
        )


def _may_attend_both_ways(checkpoint: Checkpoint, module: str) -> bool:
    """A hub's code is not downloaded, so there gte-Qwen's descendants are told by the tokenizer that they share."""
    if module.isidentifier() and (source := checkpoint.folder / f"{module}.py").is_file():
        return bool(_UNMASKS.search(source.read_text(errors="replace")))
    return _own_tokenizer_adds_eos(checkpoint)


def _own_tokenizer_adds_eos(checkpoint: Checkpoint) -> bool:
    stated = checkpoint.read_json("tokenizer_config.json")
    return bool(stated.get("auto_map") and stated.get("add_eos_token"))


def restore_eos(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """gte-Qwen's own tokenizer adds the token that is pooled. transformers' ignores the setting that asks for it."""
    eos, eos_id = tokenizer.pretrained.eos_token, tokenizer.pretrained.eos_token_id
    if _own_tokenizer_adds_eos(checkpoint) and eos and not tokenizer.encode("", add_special_tokens=True):
        tokenizer.backend.post_processor = processors.TemplateProcessing(
            f"$A {eos}", f"$A {eos} $B:1 {eos}:1", special_tokens=[(eos, eos_id)]
        )
