"""How soon `trainprobe view` shows a picture in Chromium, from the start of the command.

python -m benchmarks.viewing timeline [TRACE]    10 million events; without a TRACE, a simulated one is repeated
python -m benchmarks.viewing graph               two runs of 200,000 calls, with a planted fault

The first opening has an empty cache. The browser is running already, as a user's is.
"""

import compileall
import contextlib
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.analysing import write_large
from benchmarks.scaling import aside, repeat
from tests.viewer.browser import chromium, press, search, settled, tab

ROUNDS = 5


@contextlib.contextmanager
def opened(browser, cache: pathlib.Path, paths: list, at: str):
    """Yields the page, and the seconds until the server listened and until the picture was there."""
    with tab(browser) as page:
        began = time.perf_counter()
        words = [sys.executable, "-m", "trainprobe", "view", "--no-browser", *paths]
        environment = os.environ | {"TRAINPROBE_CACHE": str(cache)}
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            try:
                url = process.stdout.readline().decode().strip()
                listening = time.perf_counter() - began
                page.goto(url + at)
                settled(page)
                assert not page.get_by_role("alert").count()
                yield page, listening, time.perf_counter() - began
            finally:
                process.terminate()


def timed(action, *arguments) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def show(name: str, seconds: list[float]) -> None:
    print(
        f"{name:<34}median {statistics.median(seconds):7.3f} s, worst {max(seconds):7.3f} s, of {len(seconds)}",
        flush=True,
    )


def measure(scratch: pathlib.Path, paths: list, at: str, use) -> None:
    with chromium() as browser:
        with opened(browser, scratch / "cache", paths, at) as (_, _, seconds):
            show("first opening", [seconds])
        os.sync()
        times: dict[str, list[float]] = {}
        for _ in range(ROUNDS):
            with opened(browser, scratch / "cache", paths, at) as (page, listening, seconds):
                for name, value in [("until it listens", listening), ("until the picture", seconds), *use(page)]:
                    times.setdefault(name, []).append(value)
    for name, seconds in times.items():
        show(name, seconds)


def timeline(scratch: pathlib.Path, trace: str = "") -> None:
    def use(page):
        for key in "w" * 22 + "s" * 22:
            yield "a zoom", timed(press, page, key)
        yield "totals of everything", timed(press, page, "r")
        yield "a search", timed(search, page, "nccl")

    aside(write_large, str(scratch / "trace.json"), trace, 10_000_000)
    print(f"{(scratch / 'trace.json').stat().st_size / 1e9:.1f} GB")
    measure(scratch, [scratch / "trace.json"], "#/timeline", use)


def record_faulty_pair(scratch: pathlib.Path) -> list[pathlib.Path]:
    from tests.suite.faults import FAULTS
    from tests.suite.scoring import Recordings

    fault, recordings = FAULTS["tanh-gelu"], Recordings(scratch)
    return [recordings.of(job.but(steps=1)) for job in (fault.bench, fault.target())]


def graph(scratch: pathlib.Path) -> None:
    import json

    def use(page):
        assert page.locator("[data-side=target].origin").count()
        yield "the next origin", timed(press, page, "o")
        yield "a search", timed(search, page, "cross_entropy")

    sources, runs = aside(record_faulty_pair, scratch), [scratch / "bench", scratch / "target"]
    each = json.loads((sources[0] / "rank0/step0/step.json").read_text())["calls"]
    for source, run in zip(sources, runs, strict=True):
        aside(repeat, source, run, -(-200_000 // each))
    print(f"{-(-200_000 // each) * each:,} calls in each run")
    measure(scratch, runs, "", use)


if __name__ == "__main__":
    compileall.compile_dir(pathlib.Path(__file__).parents[1] / "src", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        {"timeline": timeline, "graph": graph}[sys.argv[1]](pathlib.Path(folder), *sys.argv[2:])
