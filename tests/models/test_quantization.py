import math

import psutil
import pytest
import torch
import transformers

import manymodal
from manymodal.core.errors import LoadError
from manymodal.families.registry import FAMILIES
from manymodal.layers.attention import MixtureOfExperts
from manymodal.loading import hardware
from tests.models.test_conformance import asking, scores
from tests.support.http import serving
from tests.support.outside import SMOL_TEXT, downloaded
from tests.support.running import load

BOTH = pytest.mark.parametrize("quantization", ["bnb-4bit", "bnb-8bit"])
TEXT = (
    "The ferry left the harbour an hour late, because the fog had not lifted and the pilot refused to hurry. Most of "
    "the passengers were farmers on their way to the autumn market, and they passed the time by arguing about the "
    "price of wool. A teacher sat apart from them with a pile of exercise books, marking sums in red ink. When the "
    "island finally appeared, it looked smaller than she remembered. The church had a new roof, the shop had closed, "
    "and the road to her mother's house had been widened for lorries that never came. She put the books back in her "
    "bag and waited for the others to go ashore first. Water boils at a lower temperature on a mountain than at sea "
    "level, she had told her class that morning, because the air above it weighs less. Nobody had believed her."
)


@BOTH
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_answers_with_only_its_layers_quantized(miniature, model_type, quantization):
    model = load(miniature(model_type), quantization=quantization, dtype="float32")
    decoder = model.engine.runner._decoder
    routers = [x.feed_forward.router for x in decoder.layers if isinstance(x.feed_forward, MixtureOfExperts)]
    assert all(layer.attention.out.quantized for layer in decoder.layers)
    assert not any(matrix.quantized for matrix in (decoder.embedding, decoder.head, *routers))
    with serving(model, load(miniature(model_type), "exact", dtype="float32")) as api:
        fields = asking(api, "Hello") | {"max_tokens": 1}
        ours, exact = (scores(api.chat(**fields, model=name)) for name in ("tiny", "exact"))
        assert ours != exact
        assert ours == pytest.approx(exact, abs=1.0 if quantization == "bnb-4bit" else 0.3)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_answers_in_int8(miniature, model_type):
    model = load(miniature(model_type), quantization="int8", dtype="float32")
    decoder = model.engine.runner._decoder
    routers = [x.feed_forward.router for x in decoder.layers if isinstance(x.feed_forward, MixtureOfExperts)]
    assert {x.weights.format for x in (decoder.head, *(layer.attention.out for layer in decoder.layers))} == {"int8"}
    assert all(router.weights.format == "floats" for router in routers)
    with serving(model, load(miniature(model_type), "exact", dtype="float32")) as api:
        fields = asking(api, "Hello") | {"max_tokens": 1}
        ours, exact = (scores(api.chat(**fields, model=name)) for name in ("tiny", "exact"))
        assert ours != exact
        assert ours == pytest.approx(exact, abs=0.3)


def perplexity(api):
    ids = api.model.family.tokenizer.encode(TEXT)
    logprobs = api.complete(prompt=ids, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    return math.exp(-sum(logprobs["token_logprobs"][1:]) / (len(ids) - 1))


def test_int8_keeps_perplexity_within_a_hundredth():
    with (
        serving(load(downloaded(SMOL_TEXT))) as exact,
        serving(load(downloaded(SMOL_TEXT), quantization="int8")) as api,
    ):
        assert perplexity(api) == pytest.approx(perplexity(exact), rel=0.01)


def test_encoders_stay_exact_on_both_engines(tiny_vision):
    pixels = torch.full((3, 48, 48), 99, dtype=torch.uint8)
    encoders = [
        load(tiny_vision, kernels="plain", quantization=name).engine.runner.media._encode for name in (None, "bnb-4bit")
    ]
    assert torch.equal(*(encode(pixels) for encode in encoders))
    modules = load(tiny_vision, engine="reference", quantization="bnb-4bit").engine._model.named_modules()
    quantized = [name for name, module in modules if type(module).__name__ == "Linear4bit"]
    assert quantized
    assert all(".text_model.layers." in name for name in quantized)


@BOTH
def test_perplexity_is_that_of_transformers_under_the_same_quantization(quantization):
    folder = downloaded(SMOL_TEXT)
    with serving(load(folder, quantization=quantization, dtype="float32")) as api:
        ids, ours = api.model.family.tokenizer.encode(TEXT), perplexity(api)
    same = (
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if quantization == "bnb-4bit" else {"load_in_8bit": True}
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", quantization_config=transformers.BitsAndBytesConfig(**same)
    )
    with torch.inference_mode():
        theirs = math.exp(model(torch.tensor([ids]), labels=torch.tensor([ids])).loss)
    print(f"{quantization}: perplexity {ours:.2f}, against {theirs:.2f} in transformers")
    assert ours == pytest.approx(theirs, rel=0.02)


def test_memory_falls(tiny_text):
    def growth(folder, quantization):
        hardware.release_memory()
        before = psutil.Process().memory_info().rss
        with manymodal.load(folder, quantization=quantization, device="cpu") as model:
            model.generate("Hi", max_tokens=2)
            hardware.release_memory()
            return (psutil.Process().memory_info().rss - before) >> 20

    growth(tiny_text, "bnb-4bit")  # so that bitsandbytes' own memory is not counted
    full, int8, eight, four = (growth(downloaded(SMOL_TEXT), name) for name in (None, "int8", "bnb-8bit", "bnb-4bit"))
    print(f"Resident growth in MiB: {full} in bfloat16, {int8} in int8, {eight} in 8 bits, {four} in 4")
    assert four < eight < 0.8 * full
    assert int8 < 0.7 * full


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"engine": "vllm"}, r"not installed.*\[vllm\].*--engine auto"),
        ({"quantization": "awq"}, "needs the vllm engine"),
        ({"tensor_parallel_size": 2, "engine": "batched"}, "needs --engine vllm"),
        ({"quantization": "bnb-4bit", "kernels": "avx2"}, "Leave it out"),
        ({"quantization": "int8", "engine": "reference"}, "needs the batched engine.*bnb-8bit"),
        ({"quantization": "int8", "kernels": "plain"}, "plain kernels lack it.*bnb-8bit"),
        ({"quantization": "int8", "dtype": "float16"}, "in bfloat16 or float32"),
    ],
)
def test_what_needs_another_engine_says_what_to_do(tiny_text, monkeypatch, settings, advice):
    monkeypatch.setattr("manymodal.loading.engine_choice.find_spec", lambda name: None)
    with pytest.raises(LoadError, match=advice):
        load(tiny_text, **settings)
