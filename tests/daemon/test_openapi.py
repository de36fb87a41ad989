"""Schemathesis, against the daemon's own description of itself."""

import contextlib
import os
from collections import Counter
from unittest import SkipTest

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis.checks import not_a_server_error

from manymodal.config.settings import ModelEntry
from tests.support.http import serving_on_demand

EXAMPLES = int(os.environ.get("SCHEMATHESIS_EXAMPLES", 12))


@pytest.fixture(scope="module")
def described(tiny_vision):
    with serving_on_demand(ModelEntry(model=str(tiny_vision), name="tiny", sampling={"max_tokens": 4})) as api:
        yield schemathesis.openapi.from_url(f"{api.url}/openapi.json")


@pytest.mark.slow
def test_no_request_gives_a_server_error(described):
    statuses = Counter()
    for operation in (result.ok() for result in described.get_all_operations()):
        for mode in schemathesis.GenerationMode:

            @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
            @given(case=operation.as_strategy(generation_mode=mode))
            def send(case):
                if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                    case.body["model"] = "tiny"  # or most cases would stop at a 404
                statuses[case.call_and_validate(checks=[not_a_server_error]).status_code] += 1

            with contextlib.suppress(SkipTest, Unsatisfiable):  # a route without parameters has no invalid request
                send()
    assert min(statuses[200], statuses[400]) > 20
