"""Each task can be finished, and a refusal says what to do."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.playground.driver import PICTURE, SCRIPT
from tests.support import clips, pdfs
from tests.support.pictures import drawing, encoded
from tests.support.scripting import last_prompt, say
from tests.support.tools import CITY

RECORDING = ("voice.wav", "audio/wav", clips.wav(clips.tone(1)))
USAGE = {"usage": {"prompt_tokens": 6}}


def listing(*cards):
    return {"data": [{"state": "loaded", "task": card["id"], **card} for card in cards]}


def test_a_refusal_names_the_file_and_offers_only_what_would_help(visit, scripted_model, tiny_vision):
    model = scripted_model(tiny_vision)
    ui = visit(model)
    say(ui.api, "Fine")
    ui.page.get_by_label("Low image detail").check()
    ui.give("drop", *PICTURE)
    ui.give("drop", "torn.png", "image/png", PICTURE[2][:200])
    ui.send("Compare")
    expect(ui.problem).to_contain_text("torn.png: the file is cut short")
    ui.button("Remove torn.png").click()
    ui.page.get_by_label("Low image detail").uncheck()
    model.family.context_length = 60
    ui.send("Compare")
    expect(ui.problem.get_by_role("button")).to_have_text(["Use low image detail"])
    ui.button("Use low image detail").click()
    expect(ui.problem).to_contain_text('"Low image detail, which is faster" is now on')
    ui.button("Remove red.png").click()

    model.family.context_length = 200
    ui.ask("a b " * 30)
    ui.send("a b " * 300)
    expect(ui.problem).to_contain_text("maximum context length")
    expect(ui.problem.get_by_role("button")).to_have_count(0)
    model.family.context_length = len(ui.api.model.engine.jobs[-1].prompt.token_ids)
    ui.send("Short")
    ui.button("Drop old turns").click()
    ui.ask("Short")
    expect(ui.reply).to_contain_text("did not see 2 earlier messages")


def test_code_waits_for_the_list_of_models(visit, scripted_model):
    ui, held = visit(scripted_model()), []
    ui.pretend(models=lambda route: held.append(route))
    ui.button("Code").click()
    ui.page.route("**/v1/models", lambda route: route.continue_())
    for route in held:
        route.continue_()
    expect(ui.page.get_by_role("dialog")).to_contain_text('"model": "scripted"')


def test_a_pdf_is_read_and_a_wrapped_schema_is_enforced(visit, scripted_model):
    ui = visit(scripted_model())
    named = {"name": "reply", "schema": CITY}
    expected = {"type": "json_schema", "json_schema": named}
    for wrapped in ({"response_format": expected}, {"text": {"format": {"type": "json_schema", **named}}}, named):
        ui.set("JSON schema", json.dumps(wrapped))
        assert json.loads(ui.code("curl").split("JSON")[1].lstrip("'"))["response_format"] == expected
    ui.set("JSON schema", "")
    ui.give("drop", "report.pdf", "application/pdf", pdfs.pdf(pdfs.words("Sales rose.")))
    ui.ask("Sum up")
    assert re.search(r"report\.pdf.*Sales rose\..*Sum up", last_prompt(ui.api), re.DOTALL)


@pytest.mark.slow
def test_an_agents_next_screenshot_has_its_task_and_is_drawn_whatever_its_format(visit, scripted_model, miniature):
    ui = visit(scripted_model(miniature("chatglm")))
    say(ui.api, "Action: Press it.\nGrounded Operation: CLICK(box=[[500,250,750,750]])")
    ui.give("paste", *PICTURE)
    ui.ask("Log in")
    ui.give("paste", "next.tiff", "image/tiff", encoded(drawing("blue", size=(300, 200)), "TIFF"))
    ui.ask("")
    assert "Task: Log in\nHistory steps: \n0. CLICK" in last_prompt(ui.api)
    for shown in (ui.reply, ui.said.last):
        expect(shown.get_by_alt_text("next.tiff")).to_have_js_property("naturalWidth", 300)


@pytest.mark.slow
def test_boxes_about_a_video_are_not_drawn_on_an_earlier_picture(visit, scripted_model, miniature):
    ui = visit(scripted_model(miniature("qwen2_vl")))
    say(ui.api, "<|box_start|>(100,100),(500,500)<|box_end|>")
    ui.give("drop", "red.png", "image/png", encoded(drawing("red", size=(56, 56))))
    ui.ask("Where?")
    ui.give("drop", "film.mp4", "video/mp4", clips.video([0, 90, 180, 250]))
    ui.ask("And here?")
    expect(ui.reply).to_contain_text("not on film.mp4")
    expect(ui.page.locator(".grounding")).to_have_count(1)


def test_a_recording_finds_its_model_after_a_picture_chat_and_gives_subtitles(visit, scripted_model, tiny_vision):
    def transcribe(route):
        if b"srt" in route.request.post_data_buffer.partition(b'name="response_format"')[2][:9]:
            return route.fulfill(body="1\n00:00:00,000 --> 00:00:01,000\nHi\n\n")
        events = [json.dumps({"delta": "Hi "}), json.dumps({"delta": SCRIPT}), "[DONE]"]
        return route.fulfill(body="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")

    ui = visit(scripted_model(tiny_vision))
    seer = {"id": "scripted", "task": "chat", "input_modalities": ["text", "image"]}
    ui.pretend(models=listing(seer, {"id": "transcription"}), transcriptions=transcribe)
    say(ui.api, "Fine")
    ui.page.get_by_label("Low image detail").check()
    ui.give("drop", *PICTURE)
    ui.ask("What is it?")
    ui.give("drop", "film.mp4", "video/mp4", b"film")
    ui.button("Use transcription").click()
    ui.button("Remove film.mp4").click()
    ui.send("Oslo")
    expect(ui.problem).to_have_text("Attach a recording first.")
    ui.give("drop", *RECORDING)
    form = ui.answered(ui.button("Transcribe").click).post_data_buffer
    assert all(x in form for x in (b'filename="voice.wav"', b'"prompt"\r\n\r\nOslo', b'"stream"\r\n\r\ntrue'))
    expect(ui.reply).to_contain_text(f"Transcript of voice.wavHi {SCRIPT}")
    with ui.page.expect_download() as download:
        ui.button("Download .srt").click()
    assert (download.value.suggested_filename, download.value.path().read_text()[:4]) == ("voice.srt", "1\n00")


def test_embeddings_rerank_adapters_and_downloads(visit, scripted_model):
    ui = visit(scripted_model())
    download = {"state": "downloading", "download": {"downloaded_bytes": 50 << 20, "total_bytes": 200 << 20}}
    ui.pretend(
        models=listing(
            {"id": "embedding"}, {"id": "rerank", **download}, {"id": "tuned", "task": "chat", "parent": "a"}
        ),
        embeddings={"data": [{"embedding": x} for x in ([1, 0, 0], [0, 1, 0], [0, 3, 4], [4, 0, -3])], **USAGE},
        rerank={"results": [{"index": 1, "relevance_score": 0.5}], **USAGE},
    )
    expect(ui.page.locator("#model option").last).to_have_text("tuned (adapter of a)")
    ui.pick("embedding")
    assert ui.ask("Cat\n\nCar\nVan\nKitten") == {"model": "embedding", "input": ["Cat", "Car", "Van", "Kitten"]}
    expect(ui.reply.locator("tbody").last).to_contain_text(re.compile("^CatKitten0.800CarVan0.600"))

    ui.pick("rerank")
    expect(ui.page.locator("#download")).to_have_text("25%, 50 of 200 MiB")
    assert ui.ask("Pets?\nA car\nA cat") == {"model": "rerank", "query": "Pets?", "documents": ["A car", "A cat"]}
    expect(ui.reply.get_by_role("row").last).to_contain_text(re.compile("A cat.*0.5000"))

    refusal = {"error": {"message": "documents[1] is too long.", "code": "context_length_exceeded"}}
    ui.pretend(rerank=lambda route: route.fulfill(status=400, json=refusal))
    ui.send("Pets?\n\nA car\nA long cat")
    expect(ui.problem).to_have_text("line 4 is too long.")
