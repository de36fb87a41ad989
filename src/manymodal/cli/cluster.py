"""Starts the Ray Serve application, and takes it down again at a signal."""

import contextlib
import logging
import re
import threading
from importlib.util import find_spec
from pathlib import Path

from manymodal.cli.address import bind, url_of
from manymodal.cli.signals import exiting_despite_native_code, interrupt_at_signals, reload_at_hangup
from manymodal.cluster.entries import WHY_FIXED, cluster_entries
from manymodal.cluster.local_ray import keep_ray_local, quiet_home
from manymodal.config.settings import Settings
from manymodal.core.errors import LoadError
from manymodal.server.logs import log_beside_others

log = logging.getLogger(__name__)

_APPLICATION = "manymodal"


def run_cluster(settings: Settings, address: str | None, *, has_config: bool = False) -> None:
    if find_spec("ray") is None:
        raise LoadError("Ray is not installed. Install manymodal with its extra, as in: pip install '.[ray]'")
    if settings.ssl_certfile and address:
        reason = "A Ray that is running may keep its own HTTP options, so --ssl-certfile cannot be used with --address"
        raise LoadError(f"{reason}. Put ssl_certfile and ssl_keyfile in its Serve config's http_options.")
    port = settings.port
    if address is None or port == 0:
        with bind(settings.host, port) as probe:
            port = probe.getsockname()[1]
    for entry in settings.models:  # replicas do not run in this folder
        entry.resolve_paths(Path.cwd())
    if settings.response_store_file:
        settings.response_store_file = settings.response_store_file.absolute()
    if address is None:
        _check_own_gpu(settings)
    with contextlib.ExitStack() as cleanup:
        _connect(address, cleanup)
        interrupt_at_signals()  # Ray has put in a handler of its own
        if has_config:
            reload_at_hangup(lambda: log.error("SIGHUP does not reload the config file. %s", WHY_FIXED))
        log_beside_others(settings.log_format)
        try:
            _serve(settings, port, cleanup)
            url = url_of(settings.host, port, https=bool(settings.ssl_certfile))
            print(f"\nmanymodal is serving at {url}\n", flush=True)
            threading.Event().wait()
        except KeyboardInterrupt as signal:
            log.info("Shutting down at %s. Running requests have %g s to finish.", signal, settings.drain_timeout)


def _check_own_gpu(settings: Settings) -> None:
    """A Ray on this machine alone would wait for ever for one."""
    if needy := list(filter(settings.needs_gpu, cluster_entries(settings))):
        from manymodal.loading.gpu_check import check_gpu  # late, since it brings in torch

        check_gpu(needy, settings)


def _connect(address: str | None, cleanup: contextlib.ExitStack) -> None:
    if address is None:
        keep_ray_local()
    import ray

    interrupt_at_signals()
    try:
        if address:
            with exiting_despite_native_code():  # it waits for an absent cluster in steps of 40 s
                ray.init(address, logging_level=logging.WARNING)
        else:
            real_home = cleanup.enter_context(quiet_home())
            options = {"include_dashboard": False, "runtime_env": {"env_vars": real_home}}
            ray.init("local", logging_level=logging.WARNING, object_store_memory=1 << 30, **options)  # type: ignore[arg-type]
    except (ConnectionError, ValueError) as error:
        raise LoadError(f"Ray cannot be reached at {address or 'this machine'}: {error}") from error
    cleanup.callback(ray.shutdown)


def _serve(settings: Settings, port: int, cleanup: contextlib.ExitStack) -> None:
    from ray import serve

    from manymodal.cluster.application import QUIET, application

    built = application(settings)
    http_options = {"host": settings.host, "port": port, "location": "HeadOnly"}
    if certificate := settings.ssl_certfile:
        key = settings.ssl_keyfile or certificate
        http_options |= {"ssl_certfile": str(certificate.absolute()), "ssl_keyfile": str(key.absolute())}
    serve.start(http_options=http_options, logging_config=QUIET)
    cleanup.callback(serve.delete, _APPLICATION)
    try:
        serve.run(built, name=_APPLICATION)
    except RuntimeError as error:
        status = serve.status().applications.get(_APPLICATION)
        reports = " ".join(deployment.message for deployment in status.deployments.values()) if status else ""
        ours = re.search(r"LoadError: (.*)", reports)
        raise LoadError(ours[1] if ours else f"Ray could not start the models. {error}") from error
