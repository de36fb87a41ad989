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
        self._patience = max(hosted.entry.stall_timeout for hosted in catalog)
        self.has_fired = False

    def check(self) -> bool:
        """Call every second on the event loop. True if the server is to drain and exit."""
        for hosted in self._catalog:
            if hosted.model and (stall := hosted.model.engine.stall()):
                log.critical("%s: %s Exiting, so as to be restarted (--exit-on-stall).", hosted.name, stall)
                self.has_fired, self._patience = True, self._catalog.settings.drain_timeout
        faulthandler.dump_traceback_later(self._patience + _MARGIN_SECONDS, exit=True)
        return self.has_fired

    def stop(self) -> None:
        """Once it has fired, the timer stays, in case the drain gets stuck too."""
        if not self.has_fired:
            faulthandler.cancel_dump_traceback_later()
