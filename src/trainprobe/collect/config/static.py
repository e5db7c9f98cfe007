"""Static collection: what can be known without running the job."""

from __future__ import annotations

import os
from collections.abc import Sequence

from trainprobe.collect.config.environment import describe_environment
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.files import read_files
from trainprobe.store.config import Config
from trainprobe.store.pack import PackWriter


def write_static_pack(paths: Sequence[str], writer: PackWriter) -> Config:
    """The variables are those that the scripts would start the job with."""
    redactor = Redactor()
    files = read_files(paths, redactor)
    for script in files.scripts:
        # Ascend's script finds its own folder with programs that are not run here.
        if os.path.basename(script) == "set_env.sh" and "ascend" in script.lower():
            files.environment.setdefault("ASCEND_HOME_PATH", os.path.dirname(script))
    config = describe_environment(files.environment, redactor)
    config.settings, config.passed_on = files.settings, files.passed_on
    try:
        writer.write(config)
    except OSError as error:
        raise TrainprobeError(f"cannot write {writer.path}: {error.strerror or error}; choose another path") from error
    return config
