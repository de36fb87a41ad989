"""Reads where a reranker's score comes from, and refuses what would not be followed exactly."""

from typing import Literal

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.families.embedding.pooling import activation_named
from manymodal.families.embedding.recipe import config_of, extras_of, has_pooling, module_kinds
from manymodal.tokenizing.tokenizer import Tokenizer

# A sequence classifier's one label, a language model's logits for yes and no, or Dense modules after a pooling.
Scorer = Literal["classifier", "tokens", "pooling"]

FROM_TOKENS = "classifier_from_token"  # vLLM's key, with which its users make a language model a classifier


def scorer_of(checkpoint: Checkpoint) -> Scorer | None:
    """None if it is no reranker."""
    config = checkpoint.config
    if config.get(FROM_TOKENS) or "LogitScore" in module_kinds(checkpoint):
        return "tokens"
    if has_pooling(checkpoint):
        return "pooling" if extras_of(checkpoint).get("model_type") == "CrossEncoder" else None
    is_classifier = (config.get("architectures") or [""])[0].endswith("ForSequenceClassification")
    labels = config.get("num_labels") or len(config.get("id2label") or ())
    return "classifier" if is_classifier and labels == 1 else None


def score_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[int, float]:
    """The weight of each token's logit in the score: 1 for yes, and -1 for no if there is a token for that."""
    if (spellings := checkpoint.config.get(FROM_TOKENS)) is None:
        stated = config_of(checkpoint, checkpoint.modules[-1])
        yes, no = stated.get("true_token_id"), stated.get("false_token_id")
        ids = [yes] if no is None else [yes, no]
    elif not isinstance(spellings, list) or len(spellings) > 1 + _subtracts(checkpoint):
        raise LoadError(
            f"{FROM_TOKENS} must list the token for yes, or with the method from_2_way_softmax those for no and yes."
        )
    else:
        ids = [tokenizer.id_of(str(spelling)) for spelling in reversed(spellings)]
    known = [i for i in dict.fromkeys(ids) if isinstance(i, int) and 0 <= i < len(tokenizer.pretrained)]
    if known != ids:
        raise LoadError(f"The tokens of its score, {spellings or ids}, must differ and be in its vocabulary.")
    return dict(zip(known, (1.0, -1.0), strict=False))


def _subtracts(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("method", "from_2_way_softmax") == "from_2_way_softmax"


def own_activation(checkpoint: Checkpoint) -> str:
    """In sentence-transformers' order. vLLM, whose overrides those tokens are, reads only config.json."""
    config = checkpoint.config
    stated = (
        (not config.get(FROM_TOKENS) and extras_of(checkpoint).get("activation_fn"))
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return activation_named(stated) if stated else "Sigmoid"
