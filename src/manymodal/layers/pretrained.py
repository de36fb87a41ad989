"""Loads a model as transformers' own class, for what does not run on our kernels."""

import re
from collections.abc import Sequence
from typing import Any

from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.layers.adapter_hooks import apply_adapter
from manymodal.weights.unread import check_unread

# Quantizers store more than each of their kernels reads, such as a bias of zeros.
_LEFT_BY_QUANTIZERS = r"\.(bias|g_idx|\w*scale\w*|weight_\w+)$"


def load_pretrained(kind: Any, checkpoint: Checkpoint, *, unused: Sequence[str] = (), **options: Any) -> Any:
    """Tensors that a pattern in `unused` matches may be absent, or extra. `options` are for `from_pretrained`."""
    folder = checkpoint.folder
    if checkpoint.adapter:  # it may bring a larger embedding
        options["ignore_mismatched_sizes"] = True
    model, report = kind.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
    replaced = apply_adapter(model, checkpoint.adapter) if checkpoint.adapter else set()
    # transformers would leave them random.
    if misshapen := sorted({name for name, *_ in report["mismatched_keys"]} - replaced):
        raise LoadError(f"The tensor {misshapen[0]} in {folder} does not have the shape that config.json calls for.")
    absent = {*report["missing_keys"]} - replaced
    if missing := sorted(name for name in absent if not any(re.search(pattern, name) for pattern in unused)):
        raise LoadError(f"The weights in {folder} lack {len(missing)} tensors, first {missing[0]}.")
    if "quantization_config" in checkpoint.config:
        unused = (*unused, _LEFT_BY_QUANTIZERS)
    prefix = f"{model.base_model_prefix}."  # which a checkpoint may have or lack, whatever the class does
    read = [prefix, *(name.removeprefix(prefix) for name in model.state_dict())]
    check_unread(folder, report["unexpected_keys"], read, unused)
    return model
