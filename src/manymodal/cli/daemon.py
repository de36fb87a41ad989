"""Starts the daemon: takes the port, loads the models, says how to reach them, and serves."""

import asyncio
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from manymodal.cli.address import bind, listen
from manymodal.cli.signals import at_hangup, exit_at_signals, reload_at_hangup
from manymodal.config.settings import Settings
from manymodal.server.logs import adopt_library_logs, log_in_the_background, start_logging
from manymodal.server.reloading import Reloading


def run_daemon(settings: Settings, read_config: Callable[[], Settings] | None = None) -> None:
    """Returns only if there is nothing to serve, in which case the log says why."""
    start_logging(settings.log_format)
    if reloading := Reloading(read_config) if read_config else None:
        reload_at_hangup(reloading.ask)  # it waits for the server to start
    # The port comes first, so that a busy one fails before the slow imports and downloads.
    with bind(settings.host, settings.port) as listener:
        with _without_collections():
            from manymodal.cli.announcement import announce
            from manymodal.loading.gpu_check import check_gpu
            from manymodal.loading.hardware import fit_heap_to_ulimit, fit_threads_to_quota
            from manymodal.loading.source import ModelSource
            from manymodal.server.app import create_server
            from manymodal.serving.catalog import Catalog

        check_gpu(settings.models, settings)
        fit_threads_to_quota()
        fit_heap_to_ulimit()
        adopt_library_logs(settings.log_format)
        catalog = Catalog([ModelSource(entry, settings) for entry in settings.models], settings)
        server = create_server(catalog, reloading)
        # A step gives up the GIL dozens of times, and would wait the default 5 ms for it whenever a thread parses.
        sys.setswitchinterval(0.0005)
        try:
            if not asyncio.run(catalog.preload()):
                return
            exit_at_signals(status=0)  # uvicorn takes them over, and raises them again once it has drained
            at_hangup(server.drain)
            if reloading:
                reload_at_hangup(reloading.ask)
            listen(listener)
            announce(catalog, listener.getsockname()[1])
            log_in_the_background()
            server.run([listener])
            os._exit(1 if server.has_stalled else 0)  # an orderly exit would wait for a thread that is stuck
        finally:
            catalog.close()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting torch's and transformers' objects would slow their import, and later stall every stream."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
