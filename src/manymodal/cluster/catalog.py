"""The catalog behind a cluster's routes: its models are Ray Serve deployments."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from manymodal.cluster.entries import WHY_FIXED
from manymodal.cluster.routing import prefix_of
from manymodal.config.settings import Settings
from manymodal.core.errors import ApiError, Conflict, EngineUnavailable
from manymodal.core.tasks import TaskRequest, WrongModel
from manymodal.loading.source import ModelSource
from manymodal.serving.catalog import Catalog
from manymodal.serving.hosted import Hosted, HostedModel
from manymodal.serving.progress import Progress

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1
_ATTEMPTS = 3


class ClusterCatalog(Catalog):
    """Tokenizers and descriptions are read here, as on one host. Weights are Ray's business."""

    why_fixed = WHY_FIXED

    def __init__(self, settings: Settings, handles: Mapping[str, DeploymentHandle]) -> None:  # type: ignore[type-arg]
        super().__init__([ModelSource(entry, settings) for entry in settings.models], settings)
        self._handles = handles

    async def run(self, hosted: Hosted, requests: Sequence[TaskRequest]) -> AsyncGenerator[Progress, None]:
        task, has_begun = requests[0].task, False
        if (known := hosted.base.known_description()) and task not in known.tasks:
            raise await self._wrong_model(hosted, known.tasks, task)
        handle, prefix = self._handles[hosted.base.name], prefix_of(requests[0])
        for _ in range(_ATTEMPTS):
            # Adapters share no cached prefixes, so each one's may as well go to a replica of its own.
            response = handle.options(stream=True).run.remote(
                hosted.name, requests, prefix=prefix and hosted.name + prefix
            )
            try:
                while items := await self._next(hosted, response, patient=has_begun):
                    for item in items:
                        if isinstance(item, WrongModel):  # a replica knows of no other model
                            raise await self._wrong_model(hosted, item.tasks, task)
                        if isinstance(item, ApiError):
                            raise item
                        has_begun = True
                        yield item
                return
            except RayActorError:
                if has_begun:
                    break
            except RayServeException as error:
                raise EngineUnavailable(f"{hosted.name} has no replica to take this request: {error}") from error
            finally:
                response.cancel()
        raise EngineUnavailable(f"The replica of {hosted.name} that had this request has died. Ray is replacing it.")

    async def _next(self, hosted: Hosted, response: Any, *, patient: bool) -> list[Progress | ApiError]:
        seconds = self.settings.load_timeout
        try:
            async with asyncio.timeout(None if patient else seconds):
                return await anext(response, [])
        except TimeoutError:
            raise EngineUnavailable(f"{hosted.name} has no replica after {seconds:g} s (--load-timeout).") from None

    async def load(self, hosted: Hosted) -> None:
        try:
            await asyncio.wait_for(self._handles[hosted.base.name].wake.remote(), self.settings.load_timeout)
        except (TimeoutError, RayError, RayServeException) as error:
            raise EngineUnavailable(f"{hosted.name} has no replica: {type(error).__name__}.") from error
        await self._read_status()

    async def unload(self, hosted: Hosted) -> None:
        raise Conflict("On a cluster Ray unloads models. Give this one 'replicas: 0' and an idle_timeout.", "model")

    def must_be_loaded(self, hosted: HostedModel) -> bool:
        return hosted.entry.fewest_replicas > 0

    async def maintain(self) -> None:
        while True:
            try:
                await self._read_status()
            except Exception as error:  # Ray's controller may be restarting
                log.warning("Ray's status cannot be read: %s", error)
            await asyncio.sleep(_STATUS_SECONDS)

    async def _read_status(self) -> None:
        applications = (await asyncio.to_thread(serve.status)).applications
        for hosted in self:
            handle = self._handles[hosted.name]
            status = applications[handle.app_name].deployments[handle.deployment_name]
            counts = {
                state.value if hasattr(state, "value") else state: n for state, n in status.replica_states.items()
            }
            hosted.replicas = counts.get("RUNNING", 0)
            hosted.state = "loaded" if hosted.replicas else "loading" if counts.get("STARTING") else "unloaded"
            hosted.last_error = status.message[-500:] if status.status in ("UNHEALTHY", "DEPLOY_FAILED") else None
            for adapter in hosted.adapters.values():  # each replica attaches it when it is needed
                adapter.state = hosted.state
