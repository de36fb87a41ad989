"""`manymodal pull`: downloads what serving a model would, and loads nothing."""

from manymodal.cli.terminal import show_error
from manymodal.config.settings import ModelEntry, Settings
from manymodal.config.units import show_size
from manymodal.core.checkpoint import Checkpoint
from manymodal.core.errors import LoadError
from manymodal.loading.model_files import ModelFiles, about
from manymodal.loading.overlay import Overlay


def _download(entry: ModelEntry, settings: Settings) -> Checkpoint:
    files = ModelFiles(entry, settings)
    checkpoint = files.locate()
    # Late, so that a wrong name fails at once.
    from manymodal.families.registry import family_for
    from manymodal.loading.quantization_check import check_format_is_known
    from manymodal.weights.lora.tensors import Lora
    from manymodal.weights.store import Weights

    family_for(checkpoint)  # a model that cannot be served is refused before its weights
    check_format_is_known(checkpoint)
    files.fetch_weights(checkpoint)
    Weights.of(checkpoint)  # refuses a shard that is missing or cut short
    for name, path in entry.adapters.items():
        with about(f"Its adapter {name}"):
            Lora.read(files.fetch_adapter(path))
    if entry.draft_model:
        with about(f"Its draft model {entry.draft_model}"):
            _download(settings.completed(ModelEntry(model=entry.draft_model, hub=entry.hub)), settings)
    return checkpoint.base if isinstance(checkpoint, Overlay) else checkpoint


def _summary(checkpoint: Checkpoint) -> str:
    if gguf := checkpoint.gguf:
        return f"{show_size(sum(file.size for file in gguf.files.values()))} in {gguf.first.name}"
    size = sum(file.stat().st_size for file in checkpoint.folder.iterdir() if file.is_file())
    return f"{show_size(size)} in {checkpoint.folder}"


def pull_models(settings: Settings) -> bool:
    """False if any failed, which does not stop the rest."""
    is_complete = True
    for entry in map(settings.completed, settings.models):
        try:
            checkpoint = _download(entry, settings)
        except LoadError as error:
            show_error(LoadError(f"Cannot pull {entry.model}. {error}"))
            is_complete = False
        else:
            print(f"{entry.model} is ready: {_summary(checkpoint)}", flush=True)
    return is_complete
