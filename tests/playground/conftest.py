import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.playground.driver import Playground
from tests.support.http import serving
from tests.support.outside import unavailable

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FORGET = "sessionStorage.clear(), void window.indexedDB?.deleteDatabase('manymodal')"
REPORT_VIOLATIONS = "addEventListener('securitypolicyviolation', (e) => reportError(new Error(e.violatedDirective)))"


@pytest.fixture(scope="package")
def page():
    """Not for the whole session, since asyncio.run fails on this thread for as long as Playwright is on it."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce")
        context.add_init_script(REPORT_VIOLATIONS)
        yield context.new_page()


@pytest.fixture
def visit(page):
    """Serves the models and opens the page, which may then throw nothing and fetch nothing from elsewhere."""
    with ExitStack() as stack, ThreadPoolExecutor(1) as elsewhere:
        errors, strays = [], []

        def open_page(*models, **settings):
            api = elsewhere.submit(stack.enter_context, serving(*models, **settings)).result()
            listeners = {
                "pageerror": lambda error: errors.append(error),
                "request": lambda sent: sent.url.startswith((api.url, "blob:")) or strays.append(sent.url),
            }
            for event, listener in listeners.items():
                page.on(event, listener)
                stack.callback(page.remove_listener, event, listener)
            stack.callback(page.unroute_all)
            stack.callback(page.goto, "about:blank")
            stack.callback(page.evaluate, FORGET)  # a later server may get the same port
            page.set_viewport_size({"width": 1000, "height": 600})
            page.goto(api.url)
            return Playground(page, api)

        yield open_page
        assert (errors, strays) == ([], [])
