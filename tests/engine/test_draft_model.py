"""A draft model saves steps and changes nothing else. No test here reads a real clock."""

import asyncio
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers as tf

from manymodal.config.settings import ModelEntry, Settings
from manymodal.core.errors import LoadError
from manymodal.core.request import RawPrompt
from manymodal.loading.source import ModelSource, load_model
from tests.engine.test_speculation import counting_drafts
from tests.support import miniatures, tokenizers
from tests.support.adapters import trained
from tests.support.adopted import ADOPTED
from tests.support.http import serving
from tests.support.oracle import our_chat
from tests.support.pictures import drawing
from tests.support.running import alone, greedy, is_idle, load, loaded, together, tokens_and_scores, wait_until


def source_of(folder, draft, **settings):
    entry = ModelEntry(model=str(folder), name="tiny", draft_model=draft and str(draft))
    return ModelSource(entry, Settings(device="cpu", **settings))


class Drafted:
    """A model whose clock moves only with forward passes, by so much for each of the draft model's."""

    def __init__(self, folder, draft, draft_cost=0.01, **settings):
        source = source_of(folder, draft, **settings)
        loaded.append(source.load(source.plan(source.load_family())))
        self.model, self.time, self.steps, self.passes = loaded[-1], 0.0, 0, 0
        self.drafter, self.right = self.model.engine.drafter, counting_drafts(self.model)
        self.drafter._clock = lambda: self.time
        served, small = self.model.engine.runner.model, self.drafter.model.model
        step_served, step_small = served.forward, small.forward

        def step(step):
            self.time, self.steps = self.time + 0.97 + 0.03 * len(step.tokens), self.steps + 1
            return step_served(step)

        def guess(step):
            self.time, self.passes = self.time + draft_cost, self.passes + 1
            return step_small(step)

        served.forward, small.forward = step, guess

    def assert_idle(self):
        wait_until(lambda: is_idle(self.model.engine))
        assert not (self.drafter.model.followers or self.drafter.model.cache.used or self.drafter._has_failed)


@pytest.fixture(scope="module")
def padded(tiny_text, tmp_path_factory):
    """The same model, with rows added to its vocabulary or cut from it."""

    @cache
    def make(size):
        model = tf.AutoModelForCausalLM.from_pretrained(tiny_text)
        model.resize_token_embeddings(size, mean_resizing=False)
        model.save_pretrained(folder := tmp_path_factory.mktemp("padded"))
        tokenizers.byte_level().save_pretrained(folder)
        return folder

    return make


def jobs_of(model, count=3, max_tokens=90, **sampling):
    jobs = (greedy(model, RawPrompt(list(range(10, 14 + 9 * n))), max_tokens + n) for n in range(count))
    return [(prompt, replace(given, seed=seed, **sampling)) for seed, (prompt, given) in enumerate(jobs)]


def assert_same_replies(drafted, plodding, jobs):
    expected = [tokens_and_scores(alone(plodding, job)) for job in jobs]
    assert [tokens_and_scores(alone(drafted.model, job)) for job in jobs] == expected
    assert list(map(tokens_and_scores, together(drafted.model, jobs))) == expected
    drafted.assert_idle()


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_replies_are_the_same_bits_in_under_half_the_steps_even_with_preemption(miniature, kind):
    plodding = load(folder := miniature(kind), speculation=False)
    drafted = Drafted(folder, folder, max_model_len=128, kv_cache_memory_bytes="70KiB")
    for sampling in ({}, {"temperature": 0.5, "top_k": 5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}):
        before = drafted.steps
        alone(drafted.model, jobs_of(plodding, **sampling)[0])
        assert drafted.steps - before < 90 / 2
        assert_same_replies(drafted, plodding, jobs_of(plodding, **sampling))
    assert drafted.model.engine.scheduler.preemptions


@pytest.mark.parametrize("size", [400, 512])
def test_vocabularies_may_be_padded_differently(tiny_text, padded, size):
    drafted, plodding = Drafted(tiny_text, padded(size)), load(tiny_text, speculation=False)
    assert_same_replies(drafted, plodding, jobs_of(plodding, logit_bias={430: 2.0}, repetition_penalty=1.2))
    assert drafted.right


def test_so_they_are_when_steps_run_ahead(tiny_text):
    drafted, plodding = Drafted(tiny_text, tiny_text), load(tiny_text, speculation=False)
    drafted.model.engine.runner.model.backend.is_asynchronous = True
    assert_same_replies(drafted, plodding, jobs_of(plodding, temperature=0.3))
    assert len(drafted.right) > 200


def test_a_text_model_drafts_for_one_that_takes_pictures(tiny_vision, tiny_text):
    drafted, plodding = Drafted(tiny_vision, tiny_text), load(tiny_vision, speculation=False)
    assert_same_replies(drafted, plodding, [greedy(plodding, our_chat([drawing("red"), "What is it?"]), 30)])
    assert drafted.passes


def test_constraints_and_adapters_hold(tiny_text, tmp_path):
    drafted, plodding = Drafted(tiny_text, tiny_text), load(tiny_text, "plodding", speculation=False)
    asked = {"guided_regex": "[a-z ]{60}", "max_tokens": 80, "seed": 1, "logprobs": 1}
    with serving(drafted.model, plodding) as api:
        assert api.complete(**asked)["choices"] == api.complete(**asked, model="plodding")["choices"]
        trained(tiny_text, tmp_path, lora_alpha=1)
        adapter = source_of(tiny_text, None).read_adapter("tuned", str(tmp_path))
        for model in (drafted.model, plodding):
            asyncio.run(model.engine.attach(adapter))
        assert_same_replies(drafted, plodding, jobs_of(plodding, adapter=adapter))
    assert drafted.right


@pytest.mark.parametrize(("draft", "cost"), [("mistral", 1.5), ("qwen3", 0.1)], ids=["slow", "wrong"])
def test_it_backs_off_where_it_does_not_pay(tiny_text, miniature, draft, cost):
    drafted = Drafted(tiny_text, miniature(draft), cost)
    (job,) = jobs_of(drafted.model, 1, 400, temperature=1.0)
    alone(drafted.model, job)
    before = drafted.time
    alone(drafted.model, job)
    assert drafted.time - before < 400 * 1.03


def test_it_comes_back_once_it_pays_again(tiny_text):
    drafted = Drafted(tiny_text, tiny_text, 0.1)
    (job,), small = jobs_of(drafted.model, 1, 400, temperature=0.5), drafted.drafter.model.model
    forward = small.forward
    small.forward = lambda step: -forward(step)
    alone(drafted.model, job)
    assert drafted.passes < 100
    small.forward = forward
    alone(drafted.model, job)
    before = drafted.time
    alone(drafted.model, job)
    assert drafted.time - before < 400 / 1.5


def test_it_does_no_work_in_a_crowd(tiny_text):
    drafted = Drafted(tiny_text, tiny_text)
    prompt, sampling = jobs_of(drafted.model, 1, 40)[0]
    guess, crowds = drafted.drafter.model.follow, []
    drafted.drafter.model.follow = lambda *a: crowds.append(len(drafted.model.engine.scheduler.running)) or guess(*a)
    together(drafted.model, [(prompt, replace(sampling, max_tokens=20 + 4 * n)) for n in range(16)])
    assert 0 < max(crowds) <= drafted.drafter._limits.rows_with_drafts / 2


def test_its_failure_fails_no_request(tiny_text, caplog):
    drafted, plodding = Drafted(tiny_text, tiny_text), load(tiny_text, speculation=False)
    drafted.drafter.model.model.forward = lambda step: 1 / 0
    (job,) = jobs_of(plodding, 1, 10)
    assert tokens_and_scores(alone(drafted.model, job)) == tokens_and_scores(alone(plodding, job))
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == ["The draft model failed."]


def test_it_counts_in_the_footprint(tiny_text):
    sources = [source_of(tiny_text, draft) for draft in (None, tiny_text)]
    without, beside = (source.plan(source.load_family()).footprint for source in sources)
    cache = miniatures.CONTEXT * 2 * 2 * 2 * 12 * torch.float32.itemsize
    assert beside.total - without.total > without.weights / 4 + cache


def test_what_cannot_work_is_refused_with_the_reason(tiny_text, tiny_vision, tmp_path):
    foreign = miniatures.text_model(tmp_path / "foreign", tokenizer=tokenizers.sentencepiece_like())
    recurrent = miniatures.adopted(tmp_path / "recurrent", *ADOPTED["short convolutions"])
    for served, draft, settings, reason in [
        (tiny_text, foreign, {}, "foreign cannot be used. It has another vocabulary"),
        (tiny_text, tiny_vision, {}, "only text"),
        (tiny_text, tmp_path / "absent", {}, "absent cannot be used. There is no such folder"),
        (tiny_text, recurrent, {}, "It has recurrent layers"),
        (recurrent, tiny_text, {}, "The served model has recurrent layers"),
        (tiny_text, tiny_text, {"engine": "reference"}, "A draft model needs the batched engine"),
        (tiny_text, tiny_text, {"engine": "vllm"}, "not given a draft model"),
        (tiny_text, tiny_text, {"speculation": False}, "--no-speculation"),
    ]:
        with pytest.raises(LoadError, match=reason):
            load_model(ModelEntry(model=str(served), draft_model=str(draft)), Settings(device="cpu", **settings))
