"""How a reply is shown while it streams."""

import threading

import pytest
from playwright.sync_api import expect

from tests.playground.driver import SCRIPT
from tests.support.scripting import say

RENDER_IN_PIECES = """async ([text, size]) => {
  const { MarkdownView } = await import("./playground/markdown.js");
  const node = document.createElement("div");
  const view = new MarkdownView(node);
  for (let end = size; end < text.length + size; end += size) await view.show(text.slice(0, end));
  return node.innerHTML;
}"""
HOLD_RENDERING = """() => {
  const send = fetch;
  const resumed = new Promise((resolve) => (window.resumeRendering = resolve));
  window.fetch = async (url, options) => (url.endsWith("markdown") && (await resumed), send(url, options));
}"""
DOCUMENT = "# 😀\r\n\r\n1. a\n\n2. b\n\n$$\nx\n- y\n$$\n\n|c|\n|-|\n|*d*|\n\n```\ne\n\nf\n```\n\ng"


def test_markdown_and_maths_are_shown_html_is_not_and_streaming_code_can_be_copied(visit, scripted_model):
    ui = visit(scripted_model())
    more, end = threading.Event(), threading.Event()
    say(ui.api, f"**Hi** {SCRIPT} $x^2$\n\n```py\na = 1\n", more, "b = 2\n", end, "```")
    ui.send("Hello")
    expect(ui.reply.locator("strong")).to_have_text("Hi")
    expect(ui.reply.locator("p").first).to_have_text(f"Hi {SCRIPT} x2")
    base, power = (ui.reply.locator(f"msup > {tag}").bounding_box() for tag in ("mi", "mn"))
    assert power["y"] + power["height"] < base["y"] + base["height"]

    expect(ui.reply.locator("pre")).to_have_text("a = 1")
    ui.button("Copy").hover()
    ui.page.mouse.down()
    more.set()
    ui.page.wait_for_function("() => document.querySelector('#log pre code').firstChild.data.endsWith('2')")
    ui.page.mouse.up()
    expect(ui.button("Copied")).to_be_visible()
    assert ui.page.evaluate("navigator.clipboard.readText()") == "a = 1\nb = 2"
    end.set()

    whole = ui.page.evaluate(RENDER_IN_PIECES, [DOCUMENT, 999])
    assert all(tag in whole for tag in ("<ol", "<math", "<em", "<pre"))
    assert ui.page.evaluate(RENDER_IN_PIECES, [DOCUMENT, 1]) == whole
    unrenderable = "> " * 200 + "end"
    assert ui.page.evaluate(RENDER_IN_PIECES, [unrenderable, 999]).count("&gt;") == 200


@pytest.mark.parametrize("is_stopped", [True, False], ids=["stopped", "whole"])
def test_a_message_sent_while_an_ended_reply_is_still_being_rendered_goes_out(visit, scripted_model, is_stopped):
    ui = visit(scripted_model())
    say(ui.api, "Once ", end := threading.Event())
    ui.set("Max tokens", "999" if is_stopped else str(len(ui.api.model.family.tokenizer.encode("Once "))))
    ui.page.evaluate(HOLD_RENDERING)
    ui.send("One")
    expect(ui.reply).to_contain_text("Once")
    if is_stopped:
        ui.button("Stop").click()
    end.set()
    expect(ui.reply).to_contain_text("Stopped." if is_stopped else "cut short")

    ui.send("Two")
    ui.box.press("Enter")
    expect(ui.problem).to_be_empty()
    sent = ui.answered(lambda: ui.page.evaluate("resumeRendering()")).post_data_json
    assert [message["content"].strip() for message in sent["messages"]] == ["One", "Once", "Two"]
    expect(ui.said).to_have_text(["One", "Two"])


def test_a_message_sent_in_mid_reply_stays_in_the_box_with_the_reason(visit, scripted_model):
    ui = visit(scripted_model())
    say(ui.api, "Once ", end := threading.Event())
    ui.send("One")
    expect(ui.reply).to_contain_text("Once")
    ui.send("Two")
    expect(ui.problem).to_contain_text("A reply is still coming")
    end.set()
    expect(ui.button("Retry")).to_be_visible()
    expect(ui.box).to_have_value("Two")
