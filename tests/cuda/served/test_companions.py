"""Adapters and a draft model, beside a model on the GPU."""

import pytest
import torch

from manymodal.backends.cuda.graphs import Graphs
from manymodal.config.settings import ModelEntry
from manymodal.engines.batched.draft_model import DraftModel
from tests.support.adapters import trained
from tests.support.http import serving_on_demand

pytestmark = pytest.mark.usefixtures("on_gpu", "unchecked", "unmeasured")
PROMPT = [5, 9, 21, 40, 77, 13]


def serving_on_gpu(folder, **keys):
    defaults = {"name": "tiny", "device": "cuda", "kernels": "cuda", "dtype": "float32", "max_num_seqs": 2}
    return serving_on_demand(ModelEntry(model=str(folder), **defaults | keys))


def scores(api, name, tokens):
    reply = api.complete(model=name, prompt=PROMPT, max_tokens=tokens, logprobs=0, temperature=0, ignore_eos=True)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


@torch.no_grad()
def greedy_scores(model, tokens):
    ids, found = torch.tensor([PROMPT]), []
    for _ in range(tokens):
        score, token = model(ids).logits[:, -1:].log_softmax(-1).max(-1)
        ids, found = torch.cat([ids, token], dim=1), [*found, score.item()]
    return pytest.approx(found, abs=1e-3)


def spy_on(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda own, given: calls.append(given) or method(own, given))
    return calls


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_an_adapter_gives_what_peft_does(tiny_text, tmp_path, monkeypatch, model_impl):
    adapted, replayed = trained(tiny_text, tmp_path), spy_on(monkeypatch, Graphs, "run")
    expected = greedy_scores(adapted, 2)
    with adapted.disable_adapter():
        of_the_base = greedy_scores(adapted, 2)
    with serving_on_gpu(tiny_text, adapters={"sql": str(tmp_path)}, model_impl=model_impl) as api:
        assert scores(api, "sql", 2) == expected
        assert bool(replayed) == (model_impl == "auto")
        assert scores(api, "tiny", 2) == of_the_base


def test_a_draft_model_changes_no_token(tiny_text, monkeypatch, caplog):
    guessed = spy_on(monkeypatch, DraftModel, "guess")
    with serving_on_demand(ModelEntry(model=str(tiny_text), name="cpu", dtype="float32")) as api:
        expected = scores(api, "cpu", 5)
    with serving_on_gpu(tiny_text, draft_model=str(tiny_text)) as api:
        assert scores(api, "tiny", 5) == pytest.approx(expected, abs=1e-3)
    assert guessed and "The draft model failed" not in caplog.text
