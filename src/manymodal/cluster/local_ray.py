"""A Ray on this machine that listens only on loopback and contacts nobody."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def keep_ray_local() -> None:
    """Call before importing Ray."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite the name, this means loopback on any system
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())  # Ray would keep one in the home folder
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


@contextmanager
def quiet_home() -> Iterator[dict[str, str]]:
    """Start Ray's nodes inside this, and give its workers the variables that it yields.

    Even with usage reporting off, a head node asks the cloud's metadata addresses where it is, unless its home folder
    has a cluster config. So it gets a home that has one.
    """
    real = {"HOME": str(Path.home())}
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    with tempfile.TemporaryDirectory(prefix="manymodal-ray-") as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ["HOME"] = home
        try:
            yield real
        finally:
            os.environ.update(real)
