"""Creating the run before a job starts, and dealing afterwards with the one that it replaces."""

from __future__ import annotations

import errno
import os
import sys

from trainprobe.collect.collectors import CollectorPlan
from trainprobe.collect.settings import Settings
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError, notify
from trainprobe.store.folder import Folder, open_folder
from trainprobe.store.run import schema
from trainprobe.store.run.manifest import read_json
from trainprobe.store.run.replacing import Share, settle
from trainprobe.store.run.writer import create_run, tell_of_data


def _number(variable: str) -> int | None:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else None


def place_in_job() -> Share:
    """Each process of a job prepares the same run, and must leave the others' folders alone."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return Share(int(distributed.get_rank()), int(distributed.get_world_size()))
    communication = sys.modules.get("mindspore.communication")
    if communication is not None and communication.GlobalComm.INITED:
        return Share(int(communication.get_rank()), int(communication.get_group_size()))
    if os.environ.get("MS_ROLE") == "MS_SCHED":
        return Share(-1)  # msrun's scheduler runs the script too, and owns no folder
    if (node := _number("MS_NODE_ID")) is not None:
        return Share(node, _number("MS_WORKER_NUM"))
    return Share(_number("RANK"), _number("WORLD_SIZE"))


def run_to_join(settings: Settings, share: Share) -> Folder:
    """For a rank. If the job went into the background, the command around it has ended and put the old run back."""
    run, name = open_folder(settings.run), f"rank{share.rank}"
    is_back = settings.replaces and run.child(name).exists() and not run.child(schema.REPLACED).child(name).exists()
    if is_back and read_json(run.child(name), schema.WORKER).get("command_id") != settings.command_id:
        create_run(run, {"command": None, **settings.options()}, overwrite=True, share=share)
    return run


class PreparedRun:
    """`command` is None under the Python API. Close it when the job has ended."""

    def __init__(self, settings: Settings, command: list[str] | None, *, overwrite: bool) -> None:
        if command is not None:
            CollectorPlan.joined_by(settings)  # it may refuse, before anything is changed
        self.is_written = True  # a full disk must not keep the job from training
        self.kept_old_run = False
        self._folder = folder = open_folder(settings.run)
        self._share = share if (share := place_in_job()) != Share(0, 1) else Share()
        # The job may change its working directory.
        settings.run = folder.path if "://" in folder.path else os.path.abspath(folder.path)
        self._settings = settings
        options = {"command": command and Redactor().command(command), **settings.options()}
        try:
            create_run(folder, options, overwrite=overwrite, share=self._share)
            settings.replaces = command is not None and folder.child(schema.REPLACED).exists()
            if settings.keeps_data:
                tell_of_data(folder, is_silent=bool(self._share.rank))
            if settings.monitor is not None:
                from trainprobe.store.run.live import create_token

                create_token(folder)
        except OSError as error:
            self.close()
            reason = f"cannot write to {folder.path}: {error.strerror or error}"
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise TrainprobeError(f"{reason}; choose another folder") from error
            notify(f"{reason}; training goes on unrecorded")
            self.is_written = False

    def close(self) -> None:
        try:
            old = settle(open_folder(self._settings.run), self._share)
        except (OSError, TrainprobeError) as error:
            notify(f"cannot remove the earlier run in {self._folder.path}: {error}")
            return
        if old is not None and self._share.rank is None:
            self.is_written, self.kept_old_run = False, True
            notify(f"no chosen step was finished, so the earlier run is kept, in {old.path}")

    def exit_code(self, job_code: int) -> int:
        """A script that goes on would take the earlier run for this job's."""
        return job_code or 2 * self.kept_old_run
