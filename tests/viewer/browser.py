"""Real Chromium, on pages that a real server or a report's file gives it."""

import contextlib
import shutil
import urllib.parse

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
def serving(*paths, address="0", **options):
    server = Server(address, Site(list(map(str, paths)), **options))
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


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(page)
    return page


def click(locator):
    locator.click()
    return settled(locator.page)


def button(page, name):
    return click(page.get_by_role("button", name=name, exact=True))


def search(page, text):
    page.get_by_role("searchbox", name="Search").fill(text)
    return press(page, "Enter")


def address(page):
    view, _, query = page.evaluate("location.hash").removeprefix("#/").partition("?")
    return {"view": view, **dict(urllib.parse.parse_qsl(query))}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def rows(region):
    """A table's cells, by their headings."""
    names = [name.strip() for name in region.locator("th").all_text_contents()]
    cells = region.locator("tbody tr").evaluate_all("rows => rows.map(row => [...row.cells].map(c => c.textContent))")
    return [dict(zip(names, own, strict=True)) for own in cells]


def tip(canvas, x, y):
    """At pixels from the top left, or at shares of the size."""
    canvas.scroll_into_view_if_needed()
    size = canvas.bounding_box()
    x, y = (at * size[name] if isinstance(at, float) else at for at, name in ((x, "width"), (y, "height")))
    canvas.page.mouse.move(size["x"] + x, size["y"] + y)
    return canvas.page.get_by_role("tooltip").locator("div").all_text_contents()


def painted(canvas, colour, top=0, height=None):
    """How many pixels have that colour of the theme."""
    return canvas.evaluate(
        """(canvas, [name, top, height]) => {
            const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(`--${name}`).trim().slice(1), 16);
            const { data } = canvas.getContext("2d").getImageData(0, top, canvas.width, height ?? canvas.height);
            const pixels = new DataView(data.buffer);
            let count = 0;
            for (let n = 0; n < data.length; n += 4) count += pixels.getUint32(n) >>> 8 === wanted;
            return count;
        }""",
        [colour, top, height],
    )
