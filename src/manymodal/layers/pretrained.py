"""Loads a model as transformers' own class, for what does not run on our kernels."""

from pathlib import Path
from typing import Any

from manymodal.core.errors import LoadError


def load_pretrained(kind: Any, folder: Path, *, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Tensors whose names start with one of `unused` may be absent. `options` are for `from_pretrained`."""
    model, report = kind.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **options)
    # transformers would leave them random.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise LoadError(f"The weights in {folder} lack {len(missing)} tensors, first {missing[0]}.")
    return model
