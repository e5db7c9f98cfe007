"""A whole project."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import glob
import os
import re
from collections.abc import Iterator
from typing import Any

from trainprobe.common.pools import OpenPool, no_pool
from trainprobe.common.progress import bar
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding, worst_first
from trainprobe.migrate.files import MAX_BYTES, Examined, examine_file, kind_of
from trainprobe.migrate.places import Goal
from trainprobe.migrate.python.roles import imported_devices
from trainprobe.migrate.python.rules.methods import classes_with_cuda
from trainprobe.migrate.text import decode

MAX_FILES = 1_000_000
_BYTES_PER_JOB = 200_000
_NOT_THE_PROJECT = re.compile(r"\.(git|hg|svn|tox|nox|ipynb_checkpoints|\w+_cache)|__pycache__|node_modules")


@dataclasses.dataclass
class Migration:
    root: str
    goal: Goal
    files: list[Examined]
    recorded: list[Finding] = dataclasses.field(default_factory=list)
    is_rewritten: bool = False

    @property
    def changed(self) -> dict[str, bytes]:
        return {file.path: file.rewritten for file in self.files if file.rewritten is not None}

    @property
    def rewritable(self) -> list[Finding]:
        return [found for file in self.files for found in file.findings if found.evidence.get("rewritable")]

    @property
    def findings(self) -> list[Finding]:
        """After a rewrite, what is left."""
        places = (found for file in self.files for found in file.findings)
        left = (found for found in places if not (self.is_rewritten and found.evidence.get("rewritable")))
        return worst_first([*left, *self.recorded])

    def to_json(self) -> dict[str, Any]:
        release = self.goal.release
        return {
            "findings": [finding.to_json() for finding in self.findings],
            "to": self.goal.to,
            "release": release.tag,
            "source": release.source,
            "files": len(self.files),
            "lines": sum(file.lines for file in self.files),
            "changed": list(self.changed) if self.is_rewritten else [],
            "rewritten": [finding.to_json() for finding in self.rewritable] if self.is_rewritten else [],
        }


def walk(root: str, *, without: str | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each folder, with its files and links. Version control, caches and environments are left out."""

    def is_kept(path: str) -> bool:
        is_environment = any(os.path.exists(os.path.join(path, name)) for name in ("pyvenv.cfg", "conda-meta"))
        is_output = without is not None and os.path.realpath(path) == os.path.realpath(without)
        return not (is_environment or is_output or _NOT_THE_PROJECT.fullmatch(os.path.basename(path)))

    def refuse(error: OSError) -> None:
        raise TrainprobeError(f"cannot read {error.filename}: {error.strerror}; check its permissions")

    count = 0
    for folder, inner, names in os.walk(root, onerror=refuse):
        if (count := count + len(names) + 1) > MAX_FILES:
            raise TrainprobeError(f"{root} holds more than {MAX_FILES:,} files; name the folder of the source")
        links = [name for name in inner if os.path.islink(os.path.join(folder, name))]
        inner[:] = sorted(name for name in inner if name not in links and is_kept(os.path.join(folder, name)))
        yield folder, sorted(names + links)


def examine_project(root: str, goal: Goal, open_pool: OpenPool = no_pool) -> Migration:
    sources = _sources(root)
    goal = _with_own_names(goal, [path for path, kind in sources if kind == "python"])
    jobs: list[list[tuple[str, str]]] = []
    size = _BYTES_PER_JOB
    for source in sources:
        if size >= _BYTES_PER_JOB:
            jobs.append([])
            size = 0
        jobs[-1].append(source)
        size += os.path.getsize(source[0])
    files: list[Examined] = []
    with bar(len(sources), "files") as draw, open_pool(len(jobs)) as pool:
        for examined in pool.map(_examine_all, ((job, goal) for job in jobs)):
            files += examined
            draw(len(files))
    return Migration(root, goal, files + (list(_links_outside(root, goal)) if os.path.isdir(root) else []))


def _examine_all(sources: list[tuple[str, str]], goal: Goal) -> list[Examined]:
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # the trees are many small objects, and few are garbage
    try:
        return [examine_file(path, kind, goal) for path, kind in sources]
    finally:
        gc.set_threshold(*thresholds)


def _sources(root: str) -> list[tuple[str, str]]:
    if not os.path.exists(root):
        raise TrainprobeError(f"{root} does not exist; name a project's folder, or one of its files")
    paths = [root]
    if os.path.isdir(root):
        everything = (os.path.join(folder, name) for folder, names in walk(root) for name in names)
        paths = [path.removeprefix(f".{os.sep}") for path in everything if not os.path.islink(path)]
    sources = [(path, kind) for path in paths if os.path.isfile(path) and (kind := kind_of(path))]
    if not sources:
        raise TrainprobeError(f"{root} holds no Python, notebook, shell script or config; name the project's folder")
    return sources


def _with_own_names(goal: Goal, paths: list[str]) -> Goal:
    """What one file must know of the others."""
    classes: set[str] = set()
    devices: set[str] = set()
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if b"def cuda" in (data := file.read(MAX_BYTES["python"])):
                classes.update(classes_with_cuda(decode(data)[0]))
            devices.update(imported_devices(data.decode("ascii", "ignore")))
    return goal._replace(own_classes=frozenset(classes), device_names=frozenset(devices))


def _links_outside(root: str, goal: Goal) -> Iterator[Examined]:
    """Their code runs with the project's, but is not the project's to edit."""
    inside = os.path.realpath(root)
    for path in (os.path.join(folder, name) for folder, names in walk(root) for name in names):
        if os.path.islink(path) and os.path.commonpath([inside, real := os.path.realpath(path)]) != inside:
            sources = [real] if os.path.isfile(real) else sorted(glob.glob(os.path.join(glob.escape(real), "*.py")))
            examined = (examine_file(own, kind, goal) for own in sources if (kind := kind_of(own)))
            if any(found.severity == "error" for file in examined for found in file.findings):
                message = "this symbolic link points outside the project, to code that still needs CUDA"
                path = path.removeprefix(f".{os.sep}")
                yield Examined(path, [Finding("error", "outside-link", message, f"Migrate {real} too.", file=path)])
