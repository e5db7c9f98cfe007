"""The configuration pack: a zip file with a member for each rank."""

from __future__ import annotations

import contextlib
import fcntl
import io
import json
import os
import re
import stat
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from trainprobe.errors import TrainprobeError
from trainprobe.store.config import MAX_BYTES, VERSION, Config
from trainprobe.store.folder import Folder
from trainprobe.version import __version__

FORMAT = "trainprobe-config"
MANIFEST = "pack.json"
RANK_MEMBER = r"rank(\d{1,9})\.json"
DEFAULT_NAME = "config_check_pack.zip"
MAX_UNPACKED = 1 << 30
MAX_MEMBERS = 100_000
_LOCK_SECONDS = 60
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def check_name(path: str) -> None:
    if not path.lower().endswith(".zip"):
        raise TrainprobeError(f"{path} does not end in .zip; name the pack as in {DEFAULT_NAME}")


def read_members(data: bytes, shown: str) -> dict[str, bytes]:
    """Every file of a zip, after checking that all of it is safe to unpack."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            _check_entries(entries, shown)
            members = {}
            for entry in (entry for entry in entries if not entry.is_dir()):
                with archive.open(entry) as member:
                    members[os.path.normpath(entry.filename)] = member.read(entry.file_size + 1)
            return members
    except (*_ZIP_ERRORS, OSError) as error:
        raise TrainprobeError(f"{shown} is damaged or not a zip file ({error}); copy or collect it again") from error


def _check_entries(entries: list[zipfile.ZipInfo], shown: str) -> None:
    remedy = "collect it again with `trainprobe config_check -d`"
    sizes = [entry.file_size for entry in entries]
    if len(entries) > MAX_MEMBERS or sum(sizes) > MAX_UNPACKED or max(sizes, default=0) > MAX_BYTES:
        limits = f"{MAX_UNPACKED >> 30} GiB in all, {MAX_BYTES >> 20} MiB a file, {MAX_MEMBERS:,} files"
        raise TrainprobeError(f"{shown} unpacks past the limit ({limits}); {remedy}")
    for entry in entries:
        parts = re.split(r"[/\\]", entry.filename)
        if ".." in parts or not parts[0] or ":" in parts[0] or stat.S_ISLNK(entry.external_attr >> 16):
            raise TrainprobeError(f"{shown} has a member that leads outside it, {entry.filename[:80]!r}; {remedy}")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate unbounded
            raise TrainprobeError(f"{shown} is compressed by another method than deflate; {remedy}")


def _is_another_archive(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(archive.namelist()) and not {MANIFEST, "env"} & set(archive.namelist())
    except (*_ZIP_ERRORS, OSError):
        return False


class PackWriter:
    """One rank's way into a pack that the others are writing too. The pack is whole at every moment.

    A rank leaves its part beside the pack. Whoever holds the lock takes in all the parts that are waiting, so
    hundreds of ranks share a few rewrites.
    """

    def __init__(self, path: str) -> None:
        check_name(path)
        self.path = os.path.abspath(os.path.expanduser(path))
        self._folder, self._name = Folder(os.path.dirname(self.path)), os.path.basename(self.path)
        self._writer = uuid.uuid4().hex
        if os.path.isdir(self.path):
            raise TrainprobeError(f"{path} is a folder; name a file, as in {os.path.join(path, DEFAULT_NAME)}")
        if _is_another_archive(self.path):
            raise TrainprobeError(f"{path} exists and is not a configuration pack; choose another name")

    def write(self, config: Config) -> None:
        part = f".{self._name}.{config.rank}.{config.world_size}.{self._writer}.part"
        self._folder.write(part, config.encode())
        try:
            with _locked(self._folder.child(f".{self._name}.lock").path):
                if self._folder.child(part).exists():
                    self._take_in_parts(part)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._folder.child(part).path)

    def _take_in_parts(self, own: str) -> None:
        pattern = re.compile(rf"\.{re.escape(self._name)}\.(\d+)\.(\d+)\.(\w+)\.part")
        parts = [match for name in self._folder.names() if (match := pattern.fullmatch(name))]
        manifest, members = self._existing()
        newest = os.path.getmtime(self._folder.child(own).path)
        for match in sorted(parts, key=lambda match: match[0] == own):
            with contextlib.suppress(FileNotFoundError):  # its rank gave up waiting
                if newest - os.path.getmtime(self._folder.child(match[0]).path) > 2 * _LOCK_SECONDS:
                    continue  # left by a job that was killed
                rank, world_size, writer = match[1], int(match[2]), match[3]
                # A rank that another process wrote, or another size, shows that the pack is an earlier job's.
                if manifest.get("world_size") != world_size or manifest["writers"].get(rank, writer) != writer:
                    manifest = {"format": FORMAT, "version": VERSION, "trainprobe": __version__}
                    manifest, members = manifest | {"world_size": world_size, "writers": {}}, {}
                members[f"rank{rank}.json"] = self._folder.read(match[0])
                manifest["writers"][rank] = writer
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, data in {**members, MANIFEST: json.dumps(manifest, indent=1).encode()}.items():
                archive.writestr(name, data)
        self._folder.write(self._name, buffer.getvalue())
        for match in parts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._folder.child(match[0]).path)

    def _existing(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        try:
            members = read_members(self._folder.read(self._name), self._name)
            manifest = json.loads(members[MANIFEST])
            is_ours = manifest["version"] == VERSION and isinstance(manifest["writers"], dict)
            return (manifest, members) if is_ours else ({}, {})
        except (FileNotFoundError, TrainprobeError, KeyError, TypeError, ValueError):
            return {}, {}


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    """The system frees the lock of a process that dies. The file is removed, so a waiter checks it is still there."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        with open(path, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = os.path.samestat(os.fstat(lock.fileno()), os.stat(path))
            except (BlockingIOError, FileNotFoundError):
                is_held = False
            if is_held:
                try:
                    yield
                finally:
                    os.unlink(path)
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has held {path} for {_LOCK_SECONDS} s")
        time.sleep(0.02)
