"""`manymodal serve` as a process of its own, in which a request's seed can make a step go wrong."""

import os
import random
import re
import subprocess
import sys
import threading
from contextlib import contextmanager

RAISING_SEEDS = {13: RuntimeError, 14: MemoryError}
ENDLESS_SEED = 15


@contextmanager
def faulty_server(log, *arguments, first="true", failing_loads=0.0):
    """Yields the process and its port. `first` is a shell command, such as ulimit."""
    from tests.support.running import wait_until

    serve = [sys.executable, "-P", __file__, "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
    command, variables = ["sh", "-c", f'{first} && exec "$@"', "sh", *serve], {"FAILING_LOADS": str(failing_loads)}
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or "is serving at" in log.read_text(), 120)
            found = re.search(r"serving at \S+:(\d+)/", log.read_text())
            assert found, log.read_text()
            yield process, int(found[1])
        finally:
            process.kill()


def _inject_faults():
    from manymodal.engines.batched.runner import Runner
    from manymodal.loading.chat import ChatLoader

    run, batched, draws = Runner.run, ChatLoader._batched, random.Random(0)

    def faulty_run(runner, chunks, samplers):
        for sampler in (samplers[chunk.sequence] for chunk in chunks):
            seed = sampler.sampling.seed
            if seed in RAISING_SEEDS and sampler.generated == sampler.sampling.max_tokens % 3:
                raise RAISING_SEEDS[seed]("injected")
            if seed == ENDLESS_SEED:
                threading.Event().wait()
        return run(runner, chunks, samplers)

    def faulty_load(source, *arguments):
        if draws.random() < float(os.environ["FAILING_LOADS"]):
            raise MemoryError("injected")
        return batched(source, *arguments)

    Runner.run, ChatLoader._batched = faulty_run, faulty_load


if __name__ == "__main__":
    from manymodal.cli.entry import main

    _inject_faults()
    main()
