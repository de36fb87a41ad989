"""The catalog behind a cluster's routes: its models are Ray Serve deployments."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from manymodal.cluster.routing import prefix_of
from manymodal.core.errors import ApiError, Conflict, EngineUnavailable
from manymodal.core.jobs import WrongModel
from manymodal.runtime.catalog import Catalog
from manymodal.runtime.progress import Progress
from manymodal.runtime.served import AnyRequest, job_of
from manymodal.runtime.settings import Settings
from manymodal.runtime.slot import Slot
from manymodal.runtime.source import ModelSource

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1
_ATTEMPTS = 3


class ClusterCatalog(Catalog):
    """Tokenizers and descriptions are read here, as on one host. Weights are Ray's business."""

    def __init__(self, settings: Settings, handles: Mapping[str, DeploymentHandle]) -> None:  # type: ignore[type-arg]
        super().__init__([ModelSource(entry, settings) for entry in settings.models], settings)
        self._handles = handles

    async def run(self, slot: Slot, requests: Sequence[AnyRequest]) -> AsyncGenerator[Progress, None]:
        job, has_begun = job_of(requests[0]), False
        if (known := slot.known_description()) and job not in known.jobs:
            raise await self._wrong_model(slot, known.jobs, job)
        for _ in range(_ATTEMPTS):
            response = self._handles[slot.name].options(stream=True).run.remote(requests, prefix=prefix_of(requests[0]))
            try:
                while items := await self._next(slot, response, patient=has_begun):
                    for item in items:
                        if isinstance(item, WrongModel):  # a replica knows of no other model
                            raise await self._wrong_model(slot, item.jobs, job)
                        if isinstance(item, ApiError):
                            raise item
                        has_begun = True
                        yield item
                return
            except RayActorError:
                if has_begun:
                    break
            except RayServeException as error:
                raise EngineUnavailable(f"{slot.name} has no replica to take this request: {error}") from error
            finally:
                response.cancel()
        raise EngineUnavailable(f"The replica of {slot.name} that had this request has died. Ray is replacing it.")

    async def _next(self, slot: Slot, response: Any, *, patient: bool) -> list[Progress | ApiError]:
        seconds = self.settings.load_timeout
        try:
            async with asyncio.timeout(None if patient else seconds):
                return await anext(response, [])
        except TimeoutError:
            raise EngineUnavailable(f"{slot.name} has no replica after {seconds:g} s (--load-timeout).") from None

    async def load(self, slot: Slot) -> None:
        try:
            await asyncio.wait_for(self._handles[slot.name].wake.remote(), self.settings.load_timeout)
        except (TimeoutError, RayError, RayServeException) as error:
            raise EngineUnavailable(f"{slot.name} has no replica: {type(error).__name__}.") from error
        await self._read_status()

    async def unload(self, slot: Slot) -> None:
        raise Conflict("On a cluster Ray unloads models. Give this one 'replicas: 0' and an idle_timeout.", "model")

    def must_be_loaded(self, slot: Slot) -> bool:
        return slot.entry.fewest_replicas > 0

    async def keep_house(self) -> None:
        while True:
            try:
                await self._read_status()
            except Exception as error:  # Ray's controller may be restarting
                log.warning("Ray's status cannot be read: %s", error)
            await asyncio.sleep(_STATUS_SECONDS)

    async def _read_status(self) -> None:
        applications = (await asyncio.to_thread(serve.status)).applications
        for slot in self:
            handle = self._handles[slot.name]
            status = applications[handle.app_name].deployments[handle.deployment_name]
            counts = {
                state.value if hasattr(state, "value") else state: n for state, n in status.replica_states.items()
            }
            slot.replicas = counts.get("RUNNING", 0)
            slot.state = "loaded" if slot.replicas else "loading" if counts.get("STARTING") else "unloaded"
            slot.last_error = status.message[-500:] if status.status in ("UNHEALTHY", "DEPLOY_FAILED") else None
