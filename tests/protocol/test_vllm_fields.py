"""The fields that vLLM adds to chat and completions."""

import re

import pytest
import torch
import transformers

from tests.support import miniatures, tokenizers
from tests.support.http import CHAT, COMPLETIONS, content, deltas, error_of, serving, user
from tests.support.miniatures import CONTEXT, END_IDS
from tests.support.pictures import drawing, image_part
from tests.support.running import load
from tests.support.scripting import last_job, last_prompt, say
from tests.support.tools import WEATHER

EAGER_TO_END = {"logit_bias": {END_IDS[0]: 100}, "temperature": 0}


def choice(api, **fields):
    """A completion, which must be the same streamed."""
    fields = {"temperature": 0, "return_token_ids": True, **fields}
    whole, chunks = api.complete(**fields)["choices"][0], api.stream(COMPLETIONS, **fields)
    assert "".join(deltas(chunks)) == whole["text"]
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", [])] == whole["token_ids"]
    for name in ("prompt_token_ids", "prompt_logprobs"):
        assert [chunk["choices"][0].get(name) for chunk in chunks] == [whole.get(name), *[None] * (len(chunks) - 1)]
    return whole


def ids_of(api, text):
    return api.model.family.tokenizer.encode(text)


def test_min_tokens_holds_off_every_stop_token_for_just_that_long(api):
    whole = choice(api, min_tokens=5, stop_token_ids=[40], temperature=0, logit_bias={END_IDS[0]: 100, 40: 90})
    assert (len(whole["token_ids"]), whole["token_ids"][-1], whole["finish_reason"]) == (6, END_IDS[0], "stop")
    assert not {40, *END_IDS} & set(whole["token_ids"][:5])
    assert error_of(api.post(min_tokens=9))["param"] == "min_tokens"


def test_min_tokens_lengthens_a_format_that_can_go_on_but_no_other(api):
    assert re.fullmatch("[0-9]{5}", choice(api, guided_regex="[0-9]+", min_tokens=5, **EAGER_TO_END)["text"])
    short = choice(api, guided_regex="[0-9]{1,2}", min_tokens=5, **EAGER_TO_END)
    assert (len(short["text"]), short["finish_reason"]) == (2, "stop")


@pytest.mark.parametrize(("min_tokens", "text"), [(0, "1"), (2, "1"), (3, "1#24"), (5, "1#24"), (6, "1#24#25")])
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(scripted, min_tokens, text):
    say(scripted, "1#24#25#2")
    assert choice(scripted, stop=["#2"], min_tokens=min_tokens, max_tokens=20)["text"] == text


def test_allowed_token_ids(api):
    allowed = ids_of(api, "137")
    assert set(choice(api, allowed_token_ids=allowed, temperature=2, seed=1, max_tokens=24)["token_ids"]) == {*allowed}
    assert choice(api, allowed_token_ids=allowed, guided_regex="[2-6]{3}")["text"] == "333"
    assert "No token can" in error_of(api.post(allowed_token_ids=allowed, guided_regex="2"))["message"]
    for fields in ({"allowed_token_ids": [437]}, {"allowed_token_ids": END_IDS, "min_tokens": 1}):
        assert error_of(api.post(**fields))["param"] == "allowed_token_ids"


def test_a_bad_word_is_banned_in_every_spelling_and_only_at_its_last_token(api):
    pieces = api.model.family.tokenizer.ids_by_piece
    allowed = [ids[0] for piece, ids in pieces.items() if piece in b" the"]
    fields = {"allowed_token_ids": allowed, "temperature": 2, "seed": 0, "max_tokens": 200}
    assert "the" in api.complete(**fields)["choices"][0]["text"]
    text = api.complete(**fields, bad_words=["the"])["choices"][0]["text"]
    assert "the" not in text and "th" in text and "he" in text
    assert error_of(api.post(allowed_token_ids=ids_of(api, "7"), bad_words=["77"]))["param"] == "bad_words"


def test_prompt_logprobs_are_those_of_transformers(api, tiny_text):
    ids = ids_of(api, "Once upon a time a river ran to the sea. " * 2)
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny_text)
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    for _ in ("cold", "cached"):
        whole = api.complete(prompt=ids, prompt_logprobs=2, max_tokens=1)["choices"][0]
        first, *rest = whole["prompt_logprobs"]
        assert first is None and whole["logprobs"] is None
        for token, given, row in zip(ids[1:], rest, expected[:-1], strict=True):
            ranked = row.argsort(descending=True).tolist()
            assert list(given) == list(dict.fromkeys(map(str, [token, *ranked[:2]])))
            for other, score in given.items():
                assert score["logprob"] == pytest.approx(row[int(other)].item(), abs=1e-4)
                assert score["rank"] == ranked.index(int(other)) + 1
    assert rest[0][str(ids[1])]["decoded_token"] == api.model.family.tokenizer.piece(ids[1]).decode()


def test_an_echo_and_prompt_logprobs_each_get_their_own_number_of_alternatives(api):
    whole = choice(api, prompt=[9, 8, 7], echo=True, logprobs=0, prompt_logprobs=3, max_tokens=0)
    assert [len(top) for top in whole["logprobs"]["top_logprobs"][1:]] == [1, 1]
    assert all(len(top) >= 3 for top in whole["prompt_logprobs"][1:])
    assert choice(api, prompt=[9], prompt_logprobs=0)["prompt_logprobs"] == [None]


@pytest.mark.parametrize("extra", [{}, {"tools": [WEATHER]}, {"logprobs": True}], ids=["plain", "tools", "logprobs"])
def test_a_chat_reports_its_prompt_beside_the_choices_and_tokenize_agrees(api, extra):
    fields = {"return_token_ids": True, "prompt_logprobs": 0, "n": 2, "seed": 1, **extra}
    whole, chunks = api.chat(**fields), api.stream(**fields)
    counted = api.post("/tokenize", prompt=None, messages=[user("Hello")], **extra).json()
    assert counted == {
        "tokens": whole["prompt_token_ids"],
        "count": whole["usage"]["prompt_tokens"],
        "max_model_len": CONTEXT,
    }
    assert [int(next(iter(scores))) for scores in whole["prompt_logprobs"][1:]] == counted["tokens"][1:]
    assert chunks[0]["prompt_token_ids"] == counted["tokens"]
    assert len(chunks[0]["prompt_logprobs"]) == counted["count"]
    streamed = [[], []]
    for (piece,) in (chunk["choices"] for chunk in chunks):
        streamed[piece["index"]] += piece.get("token_ids", [])
    assert streamed == [one["token_ids"] for one in whole["choices"]]
    assert sum(map(len, streamed)) == whole["usage"]["completion_tokens"]
    assert not {"prompt_token_ids", "prompt_logprobs", "token_ids"} & {*(plain := api.chat()), *plain["choices"][0]}


def test_tokenize_takes_what_shapes_a_chat_and_counts_past_the_context(api):
    def tokenized(**fields):
        return api.http.post("/tokenize", json=fields)

    spelled = tokenized(messages=[user("Hello")], add_generation_prompt=False, return_token_strs=True).json()
    assert spelled["token_strs"][-3:] == ["Hello", "<|im_end|>", "\u010a"]
    assert tokenized(messages=[user("7" * CONTEXT)]).json()["count"] > CONTEXT
    picture = {"model": "vision", "messages": [user([image_part(drawing("red"))])]}
    assert tokenized(**picture).json()["count"] == api.chat(**picture)["usage"]["prompt_tokens"]
    assert tokenized(prompt="").json() == {"tokens": [], "count": 0, "max_model_len": CONTEXT}
    assert error_of(tokenized(prompt="Hi", messages=[user("Hi")]))["param"] == "prompt"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": "23", "include_stop_str_in_output": True}, "123"),
        ({"include_stop_str_in_output": True}, "1234"),
        ({"skip_special_tokens": False}, "12<image>34"),
        ({"skip_special_tokens": False, "stop": "<image>"}, "12"),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "12<image>34<|im_end|>"),
    ],
)
def test_what_stays_in_the_text(scripted, fields, text):
    say(scripted, "12<image>34")
    assert choice(scripted, **fields)["text"] == content(scripted.chat(**fields)) == text


def test_a_stop_token_that_is_text_stays_when_asked(scripted):
    say(scripted, "1234")
    assert choice(scripted, stop_token_ids=ids_of(scripted, "3"), include_stop_str_in_output=True)["text"] == "123"


def test_truncate_prompt_tokens_keeps_the_start_token_and_the_end(scripted_model, tmp_path):
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizers.sentencepiece_like()))) as api:
        for prompt in ("0123456789", "7 " * 300_000 + "0123456789"):
            response = api.post(COMPLETIONS, prompt=prompt, truncate_prompt_tokens=4)
            assert (last_prompt(api), response.headers["x-manymodal-truncated"]) == (
                "<|endoftext|>789",
                "prompt to 4 tokens",
            )
        api.complete(prompt=[9, 8, 7], truncate_prompt_tokens=2, truncation_side="right")
        assert last_job(api).prompt.token_ids == [9, 8]
        assert api.complete(prompt="7" * 999, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == CONTEXT - 8
        assert api.complete(prompt="0123", truncate_prompt_tokens=3, echo=True)["choices"][0]["text"].startswith(
            "<|endoftext|>23"
        )
        assert "x-manymodal-truncated" not in api.post(COMPLETIONS, truncate_prompt_tokens=-1).headers


def test_a_chat_is_cut_on_the_left_unless_it_holds_media(api):
    whole, cut = (api.chat(return_token_ids=True, truncate_prompt_tokens=k)["prompt_token_ids"] for k in (None, 6))
    assert cut == whole[-6:] != whole
    picture = {"model": "vision", "messages": [user([image_part(drawing("red"))])]}
    assert error_of(api.post(**picture, truncate_prompt_tokens=6))["param"] == "truncate_prompt_tokens"
    assert error_of(api.post(truncate_prompt_tokens=6, truncation_side="right"))["param"] == "truncation_side"


@pytest.mark.parametrize(
    "layout",
    [
        "<|fim_prefix|>one <|fim_suffix|>two<|fim_middle|>",
        "<fim_prefix>one <fim_suffix>two<fim_middle>",
        "<\uff5cfim\u2581begin\uff5c>one <\uff5cfim\u2581hole\uff5c>two<\uff5cfim\u2581end\uff5c>",
        "[SUFFIX]two[PREFIX]one ",
    ],
    ids=["qwen", "starcoder", "deepseek", "codestral"],
)
def test_a_suffix_is_laid_out_as_the_tokenizer_spells_it(scripted_model, tmp_path, layout):
    tokenizer = tokenizers.byte_level(specials=[*filter(None, re.split("one |two", layout)), "<|file_sep|>"])
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizer))) as api:
        say(api, "and <|file_sep|>another file")
        whole = api.complete(prompt="one ", suffix="two")["choices"][0]
        assert (last_prompt(api), whole["text"], whole["finish_reason"]) == (layout, "and ", "stop")
        assert error_of(api.post(COMPLETIONS, suffix="two", echo=True))["param"] == "echo"


def test_sentencepiece_adds_its_space_before_the_prefix_only(scripted_model, tmp_path):
    (tokenizer := tokenizers.sentencepiece_like()).add_tokens(["<PRE>", "<SUF>", "<MID>"], special_tokens=True)
    with serving(scripted_model(miniatures.text_model(tmp_path, tokenizer=tokenizer))) as api:
        api.complete(prompt="one", suffix="two")
        assert last_prompt(api) == "<|endoftext|><PRE> one<SUF>two<MID>"


def test_a_suffix_is_refused_where_it_cannot_work(scripted):
    assert "fill-in-the-middle" in error_of(scripted.post(COMPLETIONS, suffix="two"))["message"]
    assert error_of(scripted.post(CHAT, suffix="two"))["param"] == "suffix"


@pytest.fixture(scope="module")
def caching(tiny_text):
    with serving(load(tiny_text)) as api:
        yield api


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"])
def test_only_requests_with_one_salt_share_the_cache(caching, route):
    text = f"{route} is in the blue drawer. " * 3
    given = {COMPLETIONS: {"prompt": text}, "/v1/responses": {"input": text}}.get(route, {"messages": [user(text)]})

    def is_cached(salt):
        response = caching.http.post(route, json={"max_tokens": 1, "cache_salt": salt, **given})
        return int(re.search(r'"(cached_tokens|cache_read_input_tokens)":(\d+)', response.text)[2]) >= 32

    assert [is_cached(salt) for salt in (None, "a", "b", "a", None)] == [False, False, False, True, True]
