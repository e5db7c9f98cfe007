"""A profile as a timeline file."""

from __future__ import annotations

import os
import tempfile

from trainprobe.analysis.profile.job import Job
from trainprobe.errors import TrainprobeError, os_errors
from trainprobe.store.folder import RemoteFolder, open_folder

Location = str | os.PathLike[str]


def write_timeline(job: Job, location: Location) -> None:
    from trainprobe.analysis.profile.exports.perfetto import write_perfetto

    path = os.fspath(location)
    above, name = os.path.split(path if "://" in path else os.path.abspath(os.path.expanduser(path)))
    if name.lower().endswith((".json", ".gz", ".csv", ".db")):
        raise TrainprobeError(f"{path} could be a profile's own file; name one that ends in .pftrace")
    folder = open_folder(above)
    with os_errors(f"cannot write {path}", "choose another file"):
        if isinstance(folder, RemoteFolder):
            with tempfile.TemporaryFile() as file:
                write_perfetto(job, file)
                size = file.tell()
                file.seek(0)
                folder.upload(name, file, size, lambda: None)
        else:
            os.makedirs(above, exist_ok=True)
            with open(os.path.join(above, name), "wb") as file:
                write_perfetto(job, file)
