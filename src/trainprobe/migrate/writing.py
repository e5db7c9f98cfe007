"""Putting the rewritten files on disk. Each appears by rename, so none is ever seen half-written."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator

from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.migrate.files import kind_of, redacting
from trainprobe.migrate.project import Migration, walk
from trainprobe.migrate.text import decode


def check_output(root: str, output: str) -> None:
    if not output or "://" in output:
        raise TrainprobeError(f"-o {output!r} is not a local folder; name a new one")
    if os.path.realpath(output) == os.path.realpath(root):
        raise TrainprobeError(f"-o {output} is the source itself; name a new folder, or use --in-place")
    if os.path.lexists(output) and (not os.path.isdir(output) or os.listdir(output)):
        raise TrainprobeError(f"{output} exists, and is not an empty folder; remove it, or choose another -o")


def copy_of(path: str, root: str, output: str) -> str:
    return os.path.join(output, os.path.relpath(path, root) if os.path.isdir(root) else os.path.basename(path))


def write_copy(migration: Migration, output: str) -> None:
    """The whole project, so that it runs from there. It is built aside, and moved into place at the end."""
    root, target = migration.root, os.path.realpath(output)
    changed = {os.path.normpath(path): data for path, data in migration.changed.items()}
    is_folder, exists = os.path.isdir(root), os.path.isdir(target)
    folders = list(walk(root, without=target)) if is_folder else [(os.path.dirname(root), [os.path.basename(root)])]
    with _writing(output):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", target if exists else os.path.dirname(target)) as aside:
            staged = os.path.join(aside, "project")
            for folder, names in folders:
                os.makedirs(copy_of(folder, root, staged) if is_folder else staged, exist_ok=True)
                for path in (os.path.join(folder, name) for name in names):
                    copy = copy_of(path, root, staged)
                    if (data := changed.get(os.path.normpath(path))) is not None:
                        _write_like(path, copy, data)
                    elif is_folder and os.path.islink(path):
                        os.symlink(_link_target(path, root), copy)
                    elif os.path.isfile(path):
                        shutil.copy2(path, copy)
                        _keep_permissions(path, copy)
                if is_folder:  # writable for now, or it could not be moved
                    _keep_permissions(folder, copy_of(folder, root, staged), also=stat.S_IRWXU)
            if exists and is_folder and os.stat(target).st_uid == os.geteuid():  # no more open than either was
                os.chmod(target, stat.S_IMODE(os.stat(target).st_mode) & (os.stat(root).st_mode | ~0o077))
            for name in os.listdir(staged) if exists else ():
                os.rename(os.path.join(staged, name), os.path.join(target, name))
            if not exists:
                os.rename(staged, target)
        for folder, _ in folders[exists:] if is_folder else ():
            _keep_permissions(folder, copy_of(folder, root, target))


def write_in_place(migration: Migration) -> None:
    """All files are written aside first, so that a full disk changes nothing."""
    asides: dict[str, str] = {}
    try:
        for path, data in migration.changed.items():
            folder, name = os.path.split(real := os.path.realpath(path))
            asides[real] = os.path.join(folder, f".{name}.partial")
            with _writing(path):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(asides[real])
                _write_like(real, asides[real], data)
        for real, aside in asides.items():
            with _writing(real):
                os.replace(aside, real)
    finally:
        for aside in asides.values():
            with contextlib.suppress(OSError):
                os.unlink(aside)


def diff(migration: Migration, *, for_report: bool = False) -> Iterator[bytes]:
    """In the files' own bytes, for `patch -p1` or `git apply`. For a report it is UTF-8, and holds no secret."""
    for path, data in migration.changed.items():
        name = os.fsencode(copy_of(path, migration.root, ""))
        with open(path, "rb") as file:
            versions = [file.read(), data]
        if for_report:
            versions = [redacting(kind_of(path))(decode(version)[0]).encode() for version in versions]
        old, new = (io.BytesIO(version).readlines() for version in versions)
        end = b"\t" * (b" " in name)
        for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name + end, b"b/" + name + end):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _write_like(original: str, path: str, data: bytes) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
    _keep_permissions(original, path)


def _keep_permissions(original: str, path: str, also: int = 0) -> None:
    status = os.stat(original)
    with contextlib.suppress(OSError):  # only a member may give a file to a group
        os.chown(path, -1, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode) | also)


def _link_target(link: str, root: str) -> str:
    """A link that leaves the project must still reach its target from the copy."""
    inside = os.path.realpath(root)
    real = os.path.realpath(link)
    is_inner = os.path.commonpath([inside, real]) == inside
    return os.path.relpath(real, os.path.realpath(os.path.dirname(link))) if is_inner else real


def _writing(path: str) -> contextlib.AbstractContextManager[None]:
    return os_errors(f"cannot write {path}", "check the free disk space and the permissions")
