from contextlib import ExitStack

import pytest

from tests.support.http import serving


@pytest.fixture
def scripted_family(scripted_model, miniature):
    """Serves a model type's miniature on a scripted engine, which shows the prompts that it is given."""
    with ExitStack() as servers:

        def serve(model_type, **options):
            api = servers.enter_context(serving(scripted_model(miniature(model_type), model_options=options)))
            api.model.engine.script = [api.model.family.tokenizer.pretrained.eos_token_id]
            return api

        yield serve
