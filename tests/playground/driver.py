"""Works the playground as a person would, by its labels."""

import base64
import re

from playwright.sync_api import expect

from tests.support.pictures import drawing, encoded

PICTURE = ("red.png", "image/png", encoded(drawing("red")))
SCRIPT = "<script>document.title = 'run'</script>"
GIVE_FILE = """([type, name, mediaType, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (x) => x.charCodeAt(0))], name, { type: mediaType }));
  const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
  document.activeElement.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""


def _answering(answer):
    return lambda route: route.fulfill(json=answer)


class Playground:
    def __init__(self, page, api):
        self.page, self.api = page, api
        self.box = page.get_by_label("Message", exact=True)
        self.reply = page.locator("article.assistant").last
        self.problem = page.locator("#problem")
        self.said = page.locator("article.user")
        self.state = page.locator("#state")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, label, value):
        field = self.page.get_by_label(label)
        field.evaluate("(field) => field.closest('details')?.setAttribute('open', '')")
        field.fill(value)

    def pick(self, model):
        self.page.get_by_label("Model", exact=True).select_option(model)

    def pretend(self, **answers):
        """Reloads the page with these answers, by a route's last word, in place of the server's."""
        for word, answer in answers.items():
            self.page.route(re.compile(f"/v1/.*{word}$"), answer if callable(answer) else _answering(answer))
        self.page.reload()

    def give(self, gesture, name, media_type, data):
        """The gesture is drop or paste."""
        self.page.evaluate(GIVE_FILE, [gesture, name, media_type, base64.b64encode(data).decode()])

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def answered(self, act):
        """Does something that sends a request, waits for the whole reply, and gives the request."""
        with self.page.expect_request(lambda request: request.method == "POST" and "/v1/" in request.url) as sent:
            act()
        expect(self.reply.get_by_role("button", name="Retry")).to_be_visible()
        return sent.value

    def ask(self, text):
        return self.answered(lambda: self.send(text)).post_data_json

    def code(self, language):
        self.button("Code").press("Enter")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_label(language, exact=True).check()
        dialog.get_by_role("button").last.press("Enter")
        expect(dialog.get_by_role("button", name="Copied")).to_be_visible()
        self.page.keyboard.press("Escape")
        return self.page.evaluate("navigator.clipboard.readText()")
