from tests.support.http import error_of, user


def test_media_that_cannot_be_had_are_refused_only_if_their_turn_is_kept(api):
    def answer(words):
        old = [{"type": "input_image", "image_url": "file:///gone.png"}, {"type": "input_text", "text": "la " * words}]
        turns = [user(old), {"role": "assistant", "content": "Red."}, user("Hello")]
        body = {"model": "vision", "input": turns, "truncation": "auto", "max_output_tokens": 1}
        return api.http.post("/v1/responses", json=body)

    context = api.catalog.find("vision").model.family.context_length
    assert answer(context).headers["x-manymodal-dropped-turns"] == "2"
    assert error_of(answer(1))["param"] == "input[0].content[0]"
