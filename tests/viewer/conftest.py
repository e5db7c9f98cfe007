import contextlib

import pytest

from tests.viewer import browser as browsing
from tests.viewer.samples import Samples


@pytest.fixture(scope="package", autouse=True)
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINPROBE_CACHE", str(folder))
        patch.setenv("TRAINPROBE_TOKEN_KEY", "the tests' key")
        yield folder / "traces"


@pytest.fixture(scope="package")
def samples(tmp_path_factory):
    return Samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture(scope="package")
def browser():
    with browsing.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browsing.tab(browser) as page:
        yield page


@pytest.fixture
def view(browser, samples):
    """view("bench", "ported", at="#/graph") serves these samples, or paths, and returns the settled page."""
    with contextlib.ExitStack() as servers, browsing.tab(browser) as page:

        def open_page(*names, at="", **options):
            paths = [samples[name] if isinstance(name, str) else name for name in names]
            page.goto(servers.enter_context(browsing.serving(*paths, **options)).link + at)
            return browsing.settled(page)

        yield open_page
