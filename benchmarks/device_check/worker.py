"""Runs the checks of one group's module, and writes a line of JSON as each starts and ends.

It stops after an unexpected error, which may have left the device unusable. The runner then starts another.
"""

import importlib
import json
import os
import pathlib
import re
import sys
import time
import traceback

from benchmarks.device_check.report import FAILED, NOT_RUN, PASSED


def outcome_of(check, target, log):
    """Its status, its remark, and whether this process can go on."""
    from benchmarks.device_check.target import NotRun

    began = log.stat().st_size
    try:
        target.reset()
        remark = check(target) or ""
        target.module.synchronize()
    except NotRun as reason:
        return NOT_RUN, str(reason), reason.__cause__ is None
    except AssertionError as error:
        status, remark = FAILED, str(error) or traceback.format_exc()
    except Exception:
        return FAILED, traceback.format_exc(), False
    else:
        status = PASSED
    sys.stderr.flush()
    # A collector hides its own errors from the job.
    if hidden := re.findall(r".*(?:ing|check) stopped.*", log.read_bytes()[began:].decode(errors="replace")):
        return FAILED, "\n".join(hidden), False
    return status, remark, True


def main(group, device, folder, pattern, *finished):
    folder = pathlib.Path(folder)
    with (folder / "events").open("a", buffering=1) as events:

        def tell(**event):
            print(json.dumps(event), file=events)

        from benchmarks.device_check.target import Target

        target = Target(device, folder)
        try:
            checks = importlib.import_module(group).CHECKS
        except ModuleNotFoundError as error:
            if error.name.partition(".")[0] in ("benchmarks", "tests", "trainprobe"):
                raise
            tell(missing=error.name)
            return
        names = [name for name in checks if re.search(pattern, name)]
        tell(names=names)
        for name in (name for name in names if name not in finished):
            tell(started=name)
            began = time.monotonic()
            status, remark, goes_on = outcome_of(checks[name], target, folder / "log")
            tell(name=name, status=status, remark=remark, seconds=time.monotonic() - began)
            if not goes_on:
                break
        target.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a device that has failed may hang in its exit handlers
