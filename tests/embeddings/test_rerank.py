"""The routes for reranking and scoring, with a real cross-encoder."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder

from manymodal import Model
from manymodal.dialects.rerank import RerankBody
from tests.support.http import error_of, serving_on_demand
from tests.support.outside import downloaded
from tests.support.running import wait_until

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "", "Grüße aus 東京 [SEP] 😀"]
LONG = "one two three four five six " * 100


@pytest.fixture(scope="module")
def ms_marco():
    return downloaded("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def library(ms_marco):
    return CrossEncoder(str(ms_marco), device="cpu")


@pytest.fixture(scope="module")
def api(ms_marco, tiny_text):
    embedder = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    with serving_on_demand(f"rerank={ms_marco}", f"embed={embedder}", f"chat={tiny_text}") as api:
        yield api


def post(api, route="/v1/rerank", **fields):
    return api.http.post(route, json={"model": "rerank", "query": QUERY, "documents": DOCUMENTS, **fields})


def scores(response):
    assert response.status_code == 200, response.text
    return [result["relevance_score"] for result in sorted(response.json()["results"], key=lambda x: x["index"])]


def scored(api, **fields):
    reply = api.http.post("/score", json={"model": "rerank", **fields}).json()
    assert [(item["index"], item["object"]) for item in reply["data"]] == [
        (i, "score") for i in range(len(reply["data"]))
    ]
    return [item["score"] for item in reply["data"]]


def test_ms_marco_matches_sentence_transformers(api, library):
    documents = [*DOCUMENTS, "word " * 502]
    expected = library.predict([(QUERY, document) for document in documents], batch_size=4)
    response = post(api, documents=documents)
    np.testing.assert_allclose(scores(response), expected, atol=1e-4, rtol=0)
    assert [result["index"] for result in response.json()["results"]] == np.argsort(-expected).tolist()
    tokens = sum(map(len, library.tokenizer([QUERY] * len(documents), documents).input_ids))
    assert response.json()["usage"]["total_tokens"] == response.json()["meta"]["tokens"]["input_tokens"] == tokens
    np.testing.assert_allclose(scores(post(api, normalize=True)), 1 / (1 + np.exp(-expected[:-1])), rtol=1e-4)


def test_every_shape_of_request_gives_the_same(api):
    expected, objects = scores(post(api)), [{"text": text, "id": index} for index, text in enumerate(DOCUMENTS)]
    for route in ("/rerank", "/v2/rerank"):
        assert scores(post(api, route, documents=objects, top_n=None)) == expected
    assert scores(post(api, documents=[{"body": text} for text in DOCUMENTS], rank_fields=["body"])) == expected
    assert scores(post(api, documents={"content": [{"type": "text", "text": DOCUMENTS[1]}]})) == expected[1:2]
    assert scored(api, text_1=QUERY, text_2=DOCUMENTS) == expected
    assert scored(api, queries=["Museums?", QUERY], documents=DOCUMENTS[:2])[1] == expected[1]
    assert scored(api, data_1=QUERY, data_2=DOCUMENTS[1]) == scored(api, queries=[QUERY], items=DOCUMENTS[1:2])

    best = {"index": 1, "relevance_score": expected[1]}
    assert post(api, top_n=1).json()["results"] == [best | {"document": {"text": DOCUMENTS[1]}}]
    assert post(api, top_n=1, return_documents=False).json()["results"] == [best]
    assert post(api, "/v2/rerank", top_n=1).json()["results"] == [best]
    assert post(api, documents=objects, top_n=99).json()["results"][0]["document"] == objects[1]

    in_process = Model(api.catalog.find("rerank").model)
    assert in_process.rerank(QUERY, DOCUMENTS, top_n=1) == [best]
    assert in_process.score(QUERY, DOCUMENTS).tolist() == expected


def test_a_cut_is_made_as_sentence_transformers_makes_it_and_is_named(api, library):
    for query, document, places in [(QUERY, LONG * 200, "documents[1]"), (LONG, LONG[:240], "query")]:
        cut = {"text": {"max_length": 121, "truncation": "longest_first"}}
        expected = library.predict([(query, "Hello"), (query, document[: len(LONG)])], processing_kwargs=cut)
        response = post(api, query=query, documents=["Hello", document], truncate_prompt_tokens=121)
        np.testing.assert_allclose(scores(response), expected, atol=1e-4, rtol=0)
        assert places in response.headers["x-manymodal-truncated"]
    short = scores(post(api, query="How many", documents=["one two three"]))
    assert scores(post(api, documents=[LONG], max_tokens_per_doc=3, max_tokens_per_query=2)) == short
    ends = scores(post(api, documents=[LONG], max_tokens_per_doc=2, truncation_side="left"))
    assert ends == scores(post(api, documents=["five six"]))
    assert post(api, documents=[LONG], truncation=True).json()["usage"]["prompt_tokens"] == 512
    assert "x-manymodal-truncated" not in post(api, truncate_prompt_tokens=-1, max_tokens_per_doc=4096).headers


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"documents": ["Hello", "word " * 503]}, "documents[1] with the query has 513"),
        ({"documents": [LONG], "max_tokens_per_doc": 4096}, "truncate_prompt_tokens"),
        ({"documents": []}, "empty"),
        ({"documents": None}, "required"),
        ({"documents": ["a", 7]}, "documents[1] must be a string"),
        ({"documents": [{"title": "a"}]}, "'text'"),
        ({"documents": [{"image": "data:,"}]}, "only text"),
        ({"documents": ["a"] * 2049}, "the limit is 2048"),
        ({"query": ""}, "empty"),
        ({"query": ["a"]}, "must be a string"),
        ({"top_n": -1}, "greater than or equal to 0"),
        ({"rank_fields": ["title"]}, "documents[0] has none"),
        ({"truncate_prompt_tokens": 4}, "no room"),
        ({"instruction": "Find"}, "takes no instruction"),
        ({"chat_template_kwargs": {"a": 1}}, "no score template"),
        ({"relevant_spans": {"mode": "enabled"}}, "no spans"),
    ],
)
def test_refusals_name_the_cause(api, fields, reason):
    error = error_of(post(api, **fields))
    assert reason in error["message"] and error["param"] == next(iter(fields))


@pytest.mark.parametrize("name", ["activation", "softmax"])
def test_vllms_earlier_names_for_use_activation_are_read(name):
    body = RerankBody.parse(json.dumps({"query": QUERY, "documents": DOCUMENTS, name: False}).encode())
    assert body.translate().activation == "none"


def test_a_number_that_json_cannot_send_back_is_refused(api):
    body = '{"model": "rerank", "query": "a", "documents": [{"text": "b", "year": NaN}]}'
    assert "NaN" in error_of(api.http.post("/rerank", content=body))["message"]


def test_an_embedding_model_scores_by_cosine_and_the_wrong_model_names_the_right_ones(api):
    texts = [QUERY, *DOCUMENTS[:2]]
    query, *vectors = (np.array(item.embedding) for item in api.sdk.embeddings.create(model="embed", input=texts).data)
    np.testing.assert_allclose(scored(api, model="embed", text_1=QUERY, text_2=texts[1:]), vectors @ query, atol=1e-6)
    cut = scored(api, model="embed", text_1=QUERY, text_2=LONG, max_tokens_per_doc=2, max_tokens_per_query=3)
    assert cut == scored(api, model="embed", text_1="How many people", text_2="one two")
    for fields in ({"text_1": ["a", "b"], "text_2": ["a"] * 3}, {"text_1": "a", "documents": "b"}, {}):
        error_of(api.http.post("/v1/score", json={"model": "rerank", **fields}))

    assert [card.task for card in api.sdk.models.list()] == ["rerank", "embedding", "chat"]
    assert error_of(post(api, model="embed"))["message"].endswith("cannot rerank documents. These can: rerank.")
    assert error_of(post(api, "/score", model="chat", queries="a"))["message"].endswith("These can: rerank, embed.")
    assert "is a reranker" in error_of(post(api, "/v1/embeddings", input="a"))["message"]


def test_its_tokens_are_counted(api):
    def counted():
        name = 'manymodal_prompt_tokens_total{model="rerank"}'
        return sum(
            float(line.split()[1]) for line in api.http.get("/metrics").text.splitlines() if line.startswith(name)
        )

    before = counted()
    tokens = post(api).json()["usage"]["prompt_tokens"]
    wait_until(lambda: counted() == before + tokens)
