"""Each model's settings as its replicas get them."""

from manymodal.config.settings import ModelEntry, Settings

WHY_FIXED = "On a cluster the catalog is a set of Ray's deployments. To change it, edit the config and deploy again."


def cluster_entries(settings: Settings) -> list[ModelEntry]:
    """`gpus: 0` asks for the CPU, also where a GPU is required or the node has one."""
    return [
        entry.model_copy(update={"device": "cpu"}) if entry.gpus == 0 and entry.device == "auto" else entry
        for entry in map(settings.completed, settings.models)
    ]
