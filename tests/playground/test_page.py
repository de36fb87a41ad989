"""The playground in headless Chromium, against a real server."""

import json
import re
import subprocess
import threading
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from tests.playground.driver import PICTURE, SCRIPT
from tests.support import clips, miniatures, tokenizers
from tests.support.outside import SMOL_VISION, downloaded
from tests.support.running import is_idle, load, wait_until
from tests.support.scripting import last_job, last_prompt, say
from tests.support.tools import CITY, WEATHER, tagged, thinker


@pytest.mark.slow
def test_a_real_model_chats_sees_a_picture_is_stopped_and_its_script_is_text(visit):
    model = load(downloaded(SMOL_VISION), SMOL_VISION, dtype="float32")
    ui = visit(model)
    expect(ui.state).to_have_text("loaded")
    ui.set("Temperature", "0")
    ui.set("Max tokens", "12")
    ui.ask("What is the capital of France?")
    expect(ui.reply).to_contain_text("Paris")

    ui.page.get_by_label("Low image detail").check()
    ui.give("drop", *PICTURE)
    ui.ask("What colour is the circle?")
    expect(ui.reply).to_contain_text(re.compile("red", re.IGNORECASE))

    ui.set("Max tokens", "4000")
    ui.set("Other request fields", '{"ignore_eos": true}')
    ui.send("Tell a long story.")
    expect(ui.page.locator(".exchange").nth(2)).to_contain_text(re.compile(r"first token [\d.]+ s[\d.]+ tokens/s"))
    ui.button("Stop").click()
    expect(ui.reply).to_contain_text("Stopped.")
    expect(ui.reply).to_contain_text(re.compile(r"[1-9]\d+ cached"))
    wait_until(lambda: is_idle(model.engine))

    first_word = ui.reply.locator(".text").inner_text().split()[0]
    ui.set("Other request fields", json.dumps({"guided_choice": [SCRIPT]}))
    assert first_word in ui.ask(SCRIPT)["messages"][-2]["content"]
    expect(ui.reply.locator(".text")).to_have_text(SCRIPT)
    expect(ui.page.locator("article.user").last).to_have_text(SCRIPT)
    assert (ui.page.locator("#log script").count(), ui.page.title()) == (0, "manymodal playground")


def test_reasoning_and_a_tool_call_are_shown_and_the_call_can_be_answered(visit, scripted_model, tmp_path):
    model = scripted_model(thinker(tmp_path))
    model.family.context_length = model.engine.context_length = 2000
    ui = visit(model)
    ui.set("Tools, as JSON", json.dumps(WEATHER["function"]))
    say(ui.api, "<think>", "Ask the tool.", "</think>", tagged("weather", {"city": "Oslo"}))
    assert ui.ask("Is it cold?")["tools"] == [WEATHER]
    expect(ui.reply.locator(".reasoning")).to_contain_text("Ask the tool.")
    expect(ui.reply.locator(".calls")).to_contain_text(re.compile('weather.*"Oslo"'))

    say(ui.api, "Yes.")
    ui.set("Result of weather", "-3 C")
    *_, call, result = ui.answered(ui.button("Send result").click).post_data_json["messages"]
    assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "-3 C"}
    expect(ui.reply).to_contain_text("Yes.")

    ui.button("Edit").click()
    ui.set("Corrected result of weather", "30 C")
    assert ui.answered(ui.button("Send result").click).post_data_json["messages"][1:] == [
        call,
        result | {"content": "30 C"},
    ]
    expect(ui.said).to_have_text(["Is it cold?", "Result of weather30 C"])


def test_nothing_typed_is_lost_to_a_refusal_a_failure_or_a_reload(visit, scripted_model):
    ui = visit(scripted_model())
    for label, value, reason in [
        ("Temperature", "3", "Temperature: .*2"),
        ("JSON schema", "{type:", "not valid JSON"),
        ("JSON schema", '{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ("JSON schema", '{"city": "Oslo"}', "would allow any reply"),
        ("System prompt", "long " * 600, "maximum context length"),
    ]:
        ui.set(label, value)
        ui.send("Keep me")
        expect(ui.problem).to_contain_text(re.compile(reason))
        expect(ui.box).to_have_value("Keep me")
        expect(ui.page.locator(".exchange")).to_have_count(0)
        ui.set(label, "")

    ui.set("JSON schema", json.dumps(CITY))
    ui.page.reload()
    expect(ui.box).to_have_value("Keep me")
    say(ui.api, '{"city"', RuntimeError("broken"))
    assert ui.answered(lambda: ui.box.press("Enter")).post_data_json["response_format"]["json_schema"]["schema"] == CITY
    expect(ui.reply).to_contain_text(re.compile('{"city".*broken'))

    say(ui.api, held := threading.Event())
    ui.button("Retry").click()
    expect(ui.reply).to_contain_text("Waiting")
    ui.page.keyboard.press("Escape")
    expect(ui.reply).to_contain_text("broken")
    held.set()
    ui.button("Edit").click()
    expect(ui.box).to_have_value("Keep me")


def test_files_go_only_to_a_model_that_takes_them(visit, scripted_model, miniature):
    listener, watcher = (replace(scripted_model(miniature(kind)), name=kind) for kind in ("qwen2_audio", "qwen2_vl"))
    watcher.engine.script = [watcher.family.tokenizer.pretrained.eos_token_id]
    ui = visit(scripted_model(), listener, watcher)
    expect(ui.state).to_have_text("loaded")
    ui.give("drop", "notes.zip", "application/zip", b"PK\0")
    expect(ui.problem).to_contain_text("notes.zip is not an image")

    ui.give("paste", "voice.webm", "video/webm", clips.compressed(clips.tone(1), 48000, "webm", "libopus"))
    expect(ui.problem).to_contain_text("scripted takes no audio")
    ui.button("Use qwen2_audio").click()
    assert '"type": "audio_url"' in ui.code("curl")
    ui.button("Remove voice.webm").click()

    ui.give("drop", "film.mkv", "", clips.video([0, 90, 180, 250], format="matroska"))
    ui.button("Use qwen2_vl").click()
    assert [part["type"] for part in ui.ask("What is this?")["messages"][0]["content"]] == ["video_url", "text"]
    assert watcher.engine.jobs[-1].prompt.media

    ui.api.http.post("/admin/models/scripted/unload")
    ui.pick("scripted")
    expect(ui.problem).to_contain_text("no video input, and an earlier message holds film.mkv")
    expect(ui.state).to_have_text("not loaded")


def test_a_base_model_is_not_the_one_picked_at_first(visit, scripted_model, tmp_path):
    miniatures.text_model(tmp_path, tokenizer=tokenizers.byte_level(None))
    ui = visit(replace(scripted_model(tmp_path), name="base"), scripted_model())
    expect(ui.page.get_by_label("Model", exact=True)).to_have_value("scripted")


def test_an_action_is_drawn_where_it_points_even_on_a_narrow_screen(visit, scripted_model, miniature):
    ui = visit(scripted_model(miniature("chatglm")))
    ui.page.set_viewport_size({"width": 320, "height": 640})
    say(ui.api, "Action: Press it.\nGrounded Operation: CLICK(box=[[500,250,750,750]], element_info='<b>OK</b>')")
    ui.give("paste", *PICTURE)
    ui.ask("Confirm " + "x" * 80)
    expect(ui.reply.locator(".grounding")).to_contain_text("<b>OK</b>: 256, 96, 384, 288")
    photo = ui.reply.locator(".stage img").bounding_box()
    for mark in ("polygon", ".pointer"):
        box = ui.reply.locator(mark).bounding_box()
        centre = [(box[at] + box[size] / 2 - photo[at]) / photo[size] for at, size in (("x", "width"), ("y", "height"))]
        assert centre == pytest.approx([0.625, 0.5], abs=0.01)
    assert ui.page.evaluate("[document.body, scroller].every((node) => node.scrollWidth <= 320)")
    expect(ui.button("Send")).to_be_in_viewport()
    ui.button("Settings").press("Enter")
    expect(ui.page.get_by_label("Temperature")).to_be_in_viewport()
    assert ui.page.locator("input, select, textarea").evaluate_all("(x) => x.every((y) => y.labels[0] || y.ariaLabel)")


def test_the_key_is_asked_for_and_copied_code_makes_the_same_request(visit, scripted_model, tiny_vision, monkeypatch):
    ui = visit(scripted_model(tiny_vision), api_key="sesame", admin_key="boss")
    expect(ui.page.get_by_role("dialog").get_by_label("API key")).to_be_focused()
    ui.page.keyboard.type("wrong\n")
    expect(ui.page.get_by_role("dialog")).to_contain_text("did not accept")
    ui.page.keyboard.type("sesame\n")
    expect(ui.state).to_have_text("loaded")
    expect(ui.box).to_be_focused()
    ui.button("API key").click()
    ui.page.keyboard.type("mistyped\n")
    expect(ui.page.get_by_role("dialog")).to_contain_text("did not accept")
    ui.button("Cancel").click()

    say(ui.api, "Fine")
    ui.set("Top k", "7")
    ui.give("drop", *PICTURE)
    ui.ask('It\'s "$HOME" `id` \\n\nJSON\n北京 true')
    prompt = last_prompt(ui.api)
    ui.set("Top k", "9")
    monkeypatch.setenv("MANYMODAL_API_KEY", "sesame")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    runners = {"curl": lambda code: subprocess.run(["sh"], input=code.encode(), check=True), "Python": exec}
    for language, run in runners.items():
        ui.api.model.engine.jobs.clear()
        code = ui.code(language)
        assert "sesame" not in code
        run(code)
        assert (last_prompt(ui.api), last_job(ui.api).sampling.top_k) == (prompt, 9)
