"""Work that takes many times its input's size is divided or takes turns, and running out of memory is said so."""

import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from PIL import Image

from manymodal.core import limits
from manymodal.loading import hardware
from manymodal.media import documents_pdf, images
from manymodal.media.allowance import DECODING
from manymodal.server.api import long_text
from manymodal.tokenizing import stretches
from manymodal.tokenizing.tokenizer import Tokenizer
from tests.support import pdfs, tokenizers
from tests.support.http import error_of, user
from tests.support.pictures import drawing, encoded
from tests.support.running import wait_until
from tests.support.scripting import say


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches a tokenizer, and the thread that it is on."""
    seen, encode = [], Tokenizer._encode

    def watched(tokenizer, text, add_special_tokens):
        seen.append((len(text), threading.get_ident()))
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encode", watched)
    return seen


@pytest.mark.parametrize("make", [tokenizers.byte_level, tokenizers.sentencepiece_like])
def test_stretches_give_the_tokens_of_the_whole(make, monkeypatch):
    monkeypatch.setattr(stretches, "STRETCH_CHARACTERS", 100)
    tokenizer, chance = Tokenizer(make()), random.Random(0)
    bits = ["Hello", " there", " ", "  ", "\n", "the", "12", "'s", "中\u3002", "<|im_end|>", "🎉"]
    for _ in range(4):
        text = "".join(chance.choices(bits, k=600))
        assert len(list(stretches.stretches(text, tokenizer))) > 5
        for special in (True, False):
            whole = tokenizer.encode(text, add_special_tokens=special)
            assert long_text.encode_long(text, tokenizer, add_special_tokens=special) == whole


def test_a_long_text_is_never_tokenized_whole(scripted, tokenized, monkeypatch):
    text = "Hello there " * 30_000
    tokens = scripted.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert max(tokenized)[0] <= 2 * stretches.STRETCH_CHARACTERS
    assert tokens == scripted.model.family.tokenizer.encode(text, add_special_tokens=True)

    unbroken = {"prompt": "é" * 140_000}
    assert scripted.http.post("/tokenize", json=unbroken).status_code == 200
    monkeypatch.setattr(long_text, "free_memory", lambda _: 50 << 20)
    assert "too little memory" in error_of(scripted.http.post("/tokenize", json=unbroken))["message"]
    monkeypatch.setattr(long_text, "UNBROKEN_BYTES", 200_000)
    assert "280,000 bytes" in error_of(scripted.http.post("/tokenize", json=unbroken))["message"]


def test_long_prompts_are_tokenized_one_at_a_time(scripted, tokenized):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: scripted.post(messages=[user("1 " * 50_000)]), range(4)))
    assert {error_of(reply)["code"] for reply in replies} == {"context_length_exceeded"}
    assert len({thread for length, thread in tokenized if length > 50_000}) == 1


def test_long_prompts_do_not_keep_a_short_one_waiting(scripted, monkeypatch):
    gate, encode = threading.Event(), Tokenizer._encode

    def held(tokenizer, text, add_special_tokens):
        assert len(text) < 40_000 or gate.wait(20)
        return encode(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(Tokenizer, "_encode", held)
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(scripted.post, messages=[user("Hello " * 7000)]) for _ in range(12)]
        wait_until(lambda: scripted.in_flight == 12)
        scripted.chat()
        assert not any(reply.done() for reply in replies)
        gate.set()


def test_a_short_body_of_tiny_parts_counts_as_a_large_one(scripted, monkeypatch):
    monkeypatch.setattr(limits, "ALL_BODIES_BYTES", 1_000_000)
    dense = [user([{"type": "text", "text": ""}] * 1500 + [{"type": "text", "text": "Hi"}])]  # 45 KB
    say(scripted, gate := threading.Event(), "Hello")
    with scripted.open_socket(messages=dense):
        wait_until(lambda: scripted.in_flight)
        assert error_of(scripted.post(messages=dense), 429)["code"] == "queue_full"
    gate.set()
    wait_until(lambda: scripted.post(messages=dense).status_code == 200)


def test_a_pdf_reader_draws_on_the_allowance_and_runs_alone_once_it_outgrows_its_share(monkeypatch):
    held, run = [], documents_pdf._run_reader
    monkeypatch.setattr(documents_pdf, "_run_reader", lambda *given: held.append(DECODING.used) or run(*given))

    def text_of(words):
        return documents_pdf.read_pdf(pdfs.pdf(pdfs.words(words)), "file", with_pictures=False)[0].text

    assert text_of("A usual one") == "A usual one"
    assert held == [documents_pdf.USUAL_BYTES]
    monkeypatch.setattr(documents_pdf, "USUAL_BYTES", 1 << 20)
    assert text_of("A greedy one") == "A greedy one"
    assert held[1:] == [1 << 20, DECODING.total]


def test_running_out_of_memory_is_not_blamed_on_the_request(scripted, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    picture = encoded(drawing("red", size=(8, 8)), "PNG")
    monkeypatch.setattr(Image, "new", exhausted)
    with pytest.raises(MemoryError):
        images.decode_image(picture, "part")
    monkeypatch.setattr(Tokenizer, "encode", exhausted)
    for reply in (scripted.post(), scripted.http.post("/tokenize", json={"prompt": "Hi"})):
        assert (error_of(reply, 503)["code"], reply.headers["retry-after"]) == ("out_of_memory", "1")


def test_free_memory_heeds_ulimit(monkeypatch):
    cap = psutil.Process().memory_info().data + (100 << 20)
    caps = {resource.RLIMIT_DATA: (cap, cap)}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: caps.get(kind, (resource.RLIM_INFINITY,) * 2))
    assert 50 << 20 < hardware.free_memory(torch.device("cpu")) < 150 << 20
