"""Real Chromium, on pages that a real server or a report's file gives it."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

from trainprobe.viewer.server import Server
from trainprobe.viewer.site import Site


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "the page's tests need Chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@contextlib.contextmanager
def serving(*paths, address="0"):
    server = Server(address, Site(list(map(str, paths))))
    with server.in_background():
        yield server


def settled(page):
    """Waits until what was last done is on the screen."""
    is_idle = """async () => {
        do await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
        while (document.body?.ariaBusy !== "false");
    }"""
    page.evaluate(is_idle)
    return page


@contextlib.contextmanager
def tab(browser, **options):
    """It fails on any error in the console, any dialog, and any request that leaves the machine."""
    context = browser.new_context(**{"viewport": {"width": 1440, "height": 900}, **options})
    page, faults = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: (faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
    local = ("http://127.", "file:", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
    page.faults = faults
    try:
        yield page
    finally:
        context.close()
    assert not faults
