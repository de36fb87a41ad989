"""For --exit-on-stall. Only a new process gets rid of a thread that is stuck."""

import faulthandler
import logging

from manymodal.serving.catalog import Catalog

log = logging.getLogger(__name__)

_MARGIN_SECONDS = 10


class StallWatch:
    """A step may be stuck holding the GIL, so behind this stands faulthandler's timer, which exits without it."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.has_fired = False

    def check(self) -> bool:
        """Call every second on the event loop. True if the server is to drain and exit."""
        settings, in_memory = self._catalog.settings, self._catalog.residency.models
        for hosted in in_memory:
            if hosted.model and (stall := hosted.model.engine.stall()):
                log.critical("%s: %s Exiting, so as to be restarted (--exit-on-stall).", hosted.name, stall)
                self.has_fired = True
        longest = max((s.entry.stall_timeout for s in (*self._catalog, *in_memory)), default=settings.stall_timeout)
        patience = settings.drain_timeout if self.has_fired else longest
        faulthandler.dump_traceback_later(patience + _MARGIN_SECONDS, exit=True)
        return self.has_fired

    def stop(self) -> None:
        """Once it has fired, the timer stays, in case the drain gets stuck too."""
        if not self.has_fired:
            faulthandler.cancel_dump_traceback_later()
