"""What a request gets, from either server. No request names a file of the user's."""

from __future__ import annotations

import functools
import importlib.resources
import json
import os
import traceback
from collections.abc import Mapping
from typing import NamedTuple

from trainprobe.errors import TrainprobeError
from trainprobe.viewer.site import ANSWERS, Site

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


class Reply(NamedTuple):
    status: int
    kind: str
    body: bytes


NOT_FOUND = Reply(404, "text/plain", b"there is no such page\n")


@functools.cache
def page_files() -> dict[str, bytes]:
    files = (importlib.resources.files("trainprobe.viewer") / "page").iterdir()
    return {file.name: file.read_bytes() for file in files if file.name.rpartition(".")[2] in _TYPES}


def page_file(name: str) -> Reply:
    if name not in page_files():
        return NOT_FOUND
    return Reply(200, f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8", page_files()[name])


def refusal(message: str) -> Reply:
    """The page shows it in the view's place. The request itself went well."""
    return Reply(200, "application/json", json.dumps({"refused": message}).encode())


def answer(site: Site, name: str, query: Mapping[str, str]) -> Reply:
    if name not in ANSWERS:
        return NOT_FOUND
    try:
        if name == "overview":
            site.refresh()
        return Reply(200, "application/json", site.answer(name, query))
    except TrainprobeError as error:
        return refusal(str(error))
    except Exception as error:
        if os.environ.get("TRAINPROBE_DEBUG"):
            traceback.print_exc()
        return refusal(f"internal error ({type(error).__name__}: {error}); set TRAINPROBE_DEBUG=1 to see the traceback")
