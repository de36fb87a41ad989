"""Turns the daemon's settings into a Ray Serve application: one deployment for the routes, and one for each model."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from starlette.types import ASGIApp

from manymodal.cluster.catalog import ClusterCatalog
from manymodal.cluster.entries import cluster_entries
from manymodal.cluster.replica import Replica
from manymodal.config.configure import settings_from_values
from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import LoadError
from manymodal.server.app import create_app
from manymodal.server.logs import log_beside_others

log = logging.getLogger(__name__)

_IDLE_SECONDS = 600
QUIET = {"enable_access_log": False, "log_level": "WARNING"}


@serve.ingress()
class Routes:
    def __init__(self, settings: Settings, handles: Mapping[str, Any]) -> None:
        log_beside_others(settings.log_format)
        self._app = create_app(ClusterCatalog(settings, handles))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


def _resources(entry: ModelEntry, settings: Settings, replicas_in_all: int) -> dict[str, float]:
    """Unless the entry says, a GPU where the cluster has any, and otherwise an equal share of its cores."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus, has_gpus = entry.gpus, any(node.get("GPU") for node in nodes)
    if gpus is None:
        gpus = entry.tensor_parallel_size * (settings.needs_gpu(entry) or (entry.device == "auto" and has_gpus))
    if gpus and not has_gpus:  # an autoscaler may yet bring one
        log.warning("%s waits for a node with a GPU. To serve on CPUs, give it 'device: cpu'.", entry.served_name)
    if entry.cpus or gpus:
        return {"num_cpus": entry.cpus or 1, "num_gpus": gpus}
    cores = [int(node.get("CPU", 0)) for node in nodes]
    share = next((n for n in range(max(cores), 0, -1) if sum(c // n for c in cores) >= replicas_in_all), None)
    return {"num_cpus": share or math.floor(100 / math.ceil(replicas_in_all / max(sum(cores), 1))) / 100}


def _deployment(index: int, entry: ModelEntry, settings: Settings, everyone: list[ModelEntry]) -> Any:
    resources = _resources(entry, settings, len(everyone))
    scaling: dict[str, Any] = {"num_replicas": entry.fewest_replicas}
    if entry.fewest_replicas != entry.most_replicas:
        idle = entry.idle_timeout or _IDLE_SECONDS
        scaling = {
            "autoscaling_config": {
                "min_replicas": entry.fewest_replicas,
                "max_replicas": entry.most_replicas,
                "target_ongoing_requests": max(1, entry.max_num_seqs // 2),
                "downscale_delay_s": idle,
                "look_back_period_s": min(30, max(idle, 11)),
            }
        }
    # Replicas on CPUs may share a node's memory, and so size their caches as neighbours on one host do.
    own = {"models": [entry] if resources.get("num_gpus") else everyone, "max_loaded_models": None}
    if 0 < (gpus := resources.get("num_gpus", 0)) < 1:
        own["gpu_memory_utilization"] = settings.gpu_memory_utilization * gpus  # type: ignore[assignment]
    return serve.deployment(
        Replica,
        name=f"{index}-{re.sub(r'[^A-Za-z0-9.-]+', '-', entry.served_name)}",
        ray_actor_options=resources,
        max_ongoing_requests=2 * entry.max_num_seqs,
        request_router_config={"request_router_class": "manymodal.cluster.routing:PrefixRouter"},
        health_check_period_s=2,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_constructor_retry_count=3,
        logging_config=QUIET,
        **scaling,
    ).bind(entry, settings.model_copy(update=own | {"api_key": None, "admin_key": None}))


def application(settings: Settings) -> serve.Application:
    if settings.max_loaded_models:
        raise LoadError("On a cluster Ray decides what is loaded. Drop max_loaded_models, and use 'replicas: 0'.")
    entries = cluster_entries(settings)
    everyone = [entry for entry in entries for _ in range(entry.most_replicas)]
    handles = {entry.served_name: _deployment(i, entry, settings, everyone) for i, entry in enumerate(entries)}
    # So that the routes find the file again when Ray restarts them.
    place = {"resources": {"node:__internal_head__": 0.001}} if settings.response_store_file else {}
    return serve.deployment(
        Routes,
        name="routes",
        ray_actor_options={"num_cpus": 0, **place},
        max_ongoing_requests=1024 + sum(entry.max_num_queued_reqs for entry in entries),  # so our own 429 comes first
        graceful_shutdown_timeout_s=settings.drain_timeout,
        max_constructor_retry_count=3,
        logging_config=QUIET,
    ).bind(settings, handles)


def build(args: Mapping[str, Any]) -> serve.Application:
    """For `serve deploy` and KubeRay. `args` holds what the config file would."""
    return application(settings_from_values(args))
