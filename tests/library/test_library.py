import asyncio
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest
import torch
import transformers

import manymodal
from tests.support.adapters import trained
from tests.support.http import content, user
from tests.support.outside import SMOL_TEXT, downloaded
from tests.support.pictures import drawing, encoded, image_part
from tests.support.running import wait_until
from tests.support.tools import WEATHER

GREEDY = {"do_sample": False, "max_new_tokens": 8}


@pytest.fixture(scope="module", params=["batched", "reference"])
def model(request, tiny_text):
    with manymodal.load(tiny_text, engine=request.param, dtype=torch.float32, device="cpu") as model:
        yield model


def transformers_tokens(folder, ids, **options):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return theirs.generate(torch.tensor([ids]), pad_token_id=2, **options)[0, len(ids) :].tolist()


def test_a_batch_of_texts_and_ids_gives_transformers_tokens_in_order(model, tiny_text):
    ids = transformers.AutoTokenizer.from_pretrained(tiny_text).encode("Once upon a time")
    first, second, third = model.generate(["Once upon a time", [9, 8, 7], torch.tensor(ids)], **GREEDY)
    assert first == third == model.generate(ids, **GREEDY)[0]
    assert first.token_ids == transformers_tokens(tiny_text, ids, **GREEDY)
    assert (second.token_ids, second.prompt_tokens) == (transformers_tokens(tiny_text, [9, 8, 7], **GREEDY), 3)
    assert model.generate([]) == []


def test_transformers_spellings(model):
    results = model.generate([[9], [9, 8, 7]], max_length=10, ignore_eos=True, num_return_sequences=2, do_sample=True)
    assert [result.completion_tokens for result in results] == [9, 9, 7, 7]
    assert results[0].token_ids != results[1].token_ids
    assert model.generate("Hi", max_length=3, max_new_tokens=20, ignore_eos=True)[0].completion_tokens == 20
    with pytest.raises(manymodal.InvalidRequest, match="counts the prompt"):
        model.generate([9, 8, 7], max_length=3)
    with pytest.raises(TypeError, match="Did you mean 'max_new_tokens'"):
        model.generate("Hi", max_new_token=3)


def test_beams_match_transformers_on_reference_and_are_refused_elsewhere(model, tiny_text):
    options = {"num_beams": 4, "max_new_tokens": 12}
    if model._loaded.engine.name != "reference":
        with pytest.raises(manymodal.InvalidRequest, match="engine='reference'"):
            model.generate([9, 8, 7], **options)
        return
    tokens = model.generate([9, 8, 7], **options)[0].token_ids
    assert tokens == transformers_tokens(tiny_text, [9, 8, 7], **options)
    assert tokens != transformers_tokens(tiny_text, [9, 8, 7], max_new_tokens=12)
    with pytest.raises(manymodal.InvalidRequest, match="temperature"):
        model.generate("Hi", temperature=1, **options)


def test_a_stream_adds_up_to_the_whole_and_closing_it_stops_the_work(model):
    stream = model.chat("Hello", stream=True, **GREEDY)
    assert "".join(stream) == stream.result.text
    assert stream.result == model.chat([user("Hello")], **GREEDY)
    with model.chat("Hello", stream=True, ignore_eos=True) as stream:
        next(stream)
    wait_until(lambda: model._loaded.engine.load().running == 0)
    assert stream.result.finish_reason is None


def test_a_conversation_keeps_its_finished_turns_only(model):
    talk = model.conversation("Be brief", **GREEDY)
    first = talk.send("One")
    with pytest.raises(manymodal.InvalidRequest):
        talk.send("7" * 999)
    second = "".join(talk.send("Two", stream=True))
    assert [message["content"] for message in talk.messages] == ["Be brief", "One", first.text, "Two", second]
    assert second == model.chat(talk.messages[:-1], **GREEDY).text


def test_tools_and_a_pydantic_class(model):
    class Answer(pydantic.BaseModel):
        city: Literal["Oslo"]

    talk = model.conversation(seed=0)
    (call,) = talk.send("Go", tools=[WEATHER], tool_choice="required", parallel_tool_calls=False).tool_calls
    answer = talk.send({"role": "tool", "tool_call_id": call["id"], "content": "Sun"}, response_format=Answer)
    assert Answer.model_validate_json(answer.text).city == "Oslo"
    assert [message["role"] for message in talk.messages] == ["user", "assistant", "tool", "assistant"]


def test_a_picture_may_be_an_image_a_path_or_bytes_and_gives_the_servers_answer(api, tiny_vision, tmp_path):
    (path := tmp_path / "red.png").write_bytes(encoded(picture := drawing("red")))
    expected = content(api.chat(model="vision", messages=[user([image_part(picture)])], temperature=0))
    with manymodal.load(tiny_vision, device="cpu") as model:
        for image in (picture, path, path.read_bytes()):
            assert model.chat([user([{"type": "image", "image": image}])], **GREEDY).text == expected


def test_it_works_inside_a_running_event_loop_and_fails_clearly_once_closed(tiny_text):
    async def in_a_notebook():
        with manymodal.load(tiny_text, device="cpu") as model:
            assert model.chat("Hi", **GREEDY).completion_tokens
        return model

    with pytest.raises(manymodal.ApiError, match="shut down"):
        asyncio.run(in_a_notebook()).chat("Hi")
    with pytest.raises(manymodal.LoadError, match="Did you mean 'dtype'"):
        manymodal.load(tiny_text, dtyp="float32")


LEAVES_MID_STEP = """
import sys, threading, torch, manymodal
from PIL import Image
from manymodal.engines.batched import media_cache

busy = threading.Event()

def multiply_for_a_while(*_):
    busy.set()
    for _ in range(300):
        torch.ones(300, 300) @ torch.ones(300, 300)

model = manymodal.load(sys.argv[1], device="cpu")
media_cache.MediaCache._work = multiply_for_a_while
stream = iter(model.chat("Hi", stream=True, max_tokens=400, ignore_eos=True))
next(stream)
picture = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (56, 56))}]}]
threading.Thread(target=lambda: model.chat(picture), daemon=True).start()
assert busy.wait(60)
"""


@pytest.mark.slow
def test_a_program_that_ends_during_a_reply_and_an_encoding_exits_cleanly(tiny_vision):
    ended = subprocess.run([sys.executable, "-c", LEAVES_MID_STEP, tiny_vision], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_the_manuals_example_runs(capsys):
    downloaded(SMOL_TEXT)
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    example = re.search(r"## As a library\n.*?```python\n(.*?)```", page, re.S)[1]
    exec(example, {})
    assert "Paris" in capsys.readouterr().out


def test_vllms_options(model):
    options = {"min_new_tokens": 20, "logit_bias": {2: 100}, "allowed_token_ids": [2, 9], "truncate_prompt_tokens": 2}
    (result,) = model.generate([9, 8, 7], prompt_logprobs=0, return_token_ids=True, **options)
    assert (result.prompt_token_ids, result.token_ids) == ([8, 7], [9] * 20 + [2])
    assert [scores and list(scores) for scores in result.prompt_logprobs] == [None, ["7"]]


def test_an_adapter_is_named_at_load_and_chosen_by_call(tiny_text, tmp_path):
    ids, tuned = [5, 6, 7], trained(tiny_text, tmp_path)
    expected = tuned.generate(torch.tensor([ids]), pad_token_id=2, **GREEDY)[0, len(ids) :].tolist()
    with manymodal.load(tiny_text, dtype="float32", device="cpu", adapters={"tuned": tmp_path}) as model:
        assert model.generate(ids, adapter="tuned", **GREEDY)[0].token_ids == expected
        assert model.generate(ids, **GREEDY)[0].token_ids == transformers_tokens(tiny_text, ids, **GREEDY) != expected
        with pytest.raises(manymodal.InvalidRequest, match="The model has tuned"):
            model.chat("Hello", adapter="other")
