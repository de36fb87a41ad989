"""Nothing that was written or answered is lost."""

import json
import threading

import pytest
from playwright.sync_api import expect

from tests.playground.driver import PICTURE, Playground
from tests.support.scripting import say

HAS_SAVED = """async (words) => {
  const { listThreads } = await import("./playground/store.js");
  while (!JSON.stringify(await listThreads()).includes(words)) await new Promise((wake) => setTimeout(wake, 50));
}"""
FILL_THE_STORAGE = "() => { IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') } }"


def test_conversations_outlive_a_reload_with_their_files_and_can_be_deleted(visit, scripted_model, tiny_vision):
    ui = visit(scripted_model(tiny_vision))
    say(ui.api, "**Fine**")
    ui.page.get_by_label("Low image detail").check()
    ui.give("drop", *PICTURE)
    first = ui.ask("One")["messages"]
    ui.give("drop", "unsent.txt", "text/plain", b"Notes")
    ui.page.evaluate(HAS_SAVED, r"attached\":[{")
    ui.page.reload()
    expect(ui.reply.locator("strong")).to_have_text("Fine")
    ui.button("Remove unsent.txt").click()
    assert ui.ask("Two")["messages"][:2] == [*first, {"role": "assistant", "content": "**Fine**"}]

    ui.button("New chat").dblclick()
    expect(ui.said).to_have_count(0)
    ui.button("Undo").click()
    expect(ui.said).to_have_text(["One", "Two"])
    ui.button("New chat").click()
    ui.ask("Other")
    ui.button("Chats").click()
    ui.button("Delete One").dblclick()
    ui.button("Undo").click()
    ui.button("Delete Other").click()
    ui.button("One").click()
    expect(ui.said).to_have_text(["One", "Two"])
    expect(ui.said.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 512)
    ui.button("Chats").click()
    expect(ui.page.locator("#chats .title")).to_have_text(["One"])


def test_edit_retry_and_a_reload_in_mid_reply_replace_nothing(visit, scripted_model):
    ui = visit(scripted_model())
    ui.ask("One")
    ui.ask("Two")
    ui.button("Edit").dblclick()
    expect(ui.box).to_have_value("Two")
    ui.button("Undo the edit").click()
    expect(ui.box).to_have_value("")

    say(ui.api, "Fragment ", held := threading.Event())
    ui.button("Retry").click()
    expect(ui.reply).to_contain_text("Fragment")
    ui.button("Stop").click()
    expect(ui.reply).to_contain_text("Hello there")
    held.set()
    ui.button("Later version").click()
    expect(ui.reply).to_contain_text("FragmentStopped.")

    say(ui.api, "Half ", held := threading.Event())
    ui.button("Edit from here").click()
    ui.send("Uno")
    ui.page.evaluate(HAS_SAVED, "Half")
    ui.page.reload()
    held.set()
    expect(ui.reply).to_contain_text("HalfThe page was closed")
    expect(ui.said).to_have_text(["Uno"])
    ui.button("Earlier version").click()
    expect(ui.said).to_have_text(["One", "Two"])


@pytest.mark.slow
def test_two_tabs_keep_both_their_turns_and_a_full_storage_is_reported(visit, scripted_model):
    ui = visit(scripted_model())
    ui.ask("One")
    with ui.page.context.new_page() as tab:
        tab.goto(ui.api.url)
        other = Playground(tab, ui.api)
        other.button("Chats").click()
        other.button("One").click()
        expect(other.said).to_have_text(["One"])
        other.ask("There")
    ui.ask("Here")
    expect(ui.page.locator("#saving")).to_contain_text("Chats now has both")
    for place, last in ((1, "There"), (0, "Here")):
        ui.button("Chats").click()
        ui.button("One").nth(place).click()
        expect(ui.said).to_have_text(["One", last])

    ui.page.evaluate(FILL_THE_STORAGE)
    ui.ask("More")
    expect(ui.page.locator("#saving")).to_contain_text("not being saved. The browser's storage is full")
    ui.page.reload()
    expect(ui.said).to_have_text(["One", "Here"])


def test_the_settings_of_the_first_release_open_though_storage_is_refused(visit, scripted_model):
    ui = visit(scripted_model(), api_key="sesame")
    saved = {
        "key": "sesame",
        "model": "scripted",
        "message": "Hi",
        "system": "Be brief.",
        "top_k": "7",
        "truncate": True,
    }
    for name, value in saved.items():
        ui.page.evaluate("(item) => sessionStorage.setItem(...item)", [f"manymodal.{name}", json.dumps(value)])
    ui.page.reload()
    ui.page.evaluate("() => { indexedDB.open = () => { throw new DOMException('', 'SecurityError') } }")
    expect(ui.state).to_have_text("loaded")
    sent = ui.answered(lambda: ui.box.press("Enter")).post_data_json
    assert [message["content"] for message in sent["messages"]] == ["Be brief.", "Hi"]
    assert (sent["top_k"], sent["truncation"]) == (7, "auto")
    expect(ui.page.locator("#saving")).to_contain_text("does not let this page store")
