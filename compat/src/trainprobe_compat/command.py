"""The `msprobe` command. As the original does, it exits with 0 when it has finished, whatever it found."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
import time
from typing import NoReturn

from trainprobe import __version__
from trainprobe.cli.main import main as trainprobe
from trainprobe.errors import TrainprobeError, notify
from trainprobe_compat.config import RUN
from trainprobe_compat.refusals import unsupported

_USAGE = """usage: msprobe config_check -d [FILE...] [-o X.zip] | -c BENCH.zip CMP.zip [-o DIR]
       msprobe compare -tp TARGET -gp GOLDEN [-o DIR]

This is trainprobe under msprobe's names. `trainprobe --help` lists the rest."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TrainprobeError(f"{message}; see `{self.prog} --help`")


def main() -> int:
    words = sys.argv[1:]
    if words[:1] in (["-f"], ["--framework"]):  # of older releases; a dump says which it is
        words = words[2:]
    try:
        if not words or words[0] in ("-h", "--help", "-V", "--version"):
            print(f"trainprobe-compat {__version__}" if words[:1] in (["-V"], ["--version"]) else _USAGE)
            return 0 if words else 2
        if words[0] == "config_check":
            return trainprobe([*words, "--exit-zero"])
        if words[0] == "compare":
            return _compare(words[1:])
        raise unsupported(f"`msprobe {words[0]}`", "use config_check or compare")
    except TrainprobeError as error:
        notify(str(error))
        return 2


def _compare(words: list[str]) -> int:
    parser = _Parser(prog="msprobe compare", allow_abbrev=False)
    parser.add_argument("-tp", "--target_path", required=True, metavar="PATH", help="the dump to check")
    parser.add_argument("-gp", "--golden_path", required=True, metavar="PATH", help="the one that trains well")
    parser.add_argument("-o", "--output_path", default="./output", metavar="DIR", help="default: ./output")
    parser.add_argument("-m", "--mode", default="auto", metavar="auto")
    # Calls are always paired whatever their numbers, and the first difference is always named.
    parser.add_argument("-fm", "--fuzzy_match", "-da", "--diff_analyze", action="store_true", help="always on")
    arguments, others = parser.parse_known_args(words)
    if others or arguments.mode != "auto":
        raise unsupported(f"the option {others[0]}" if others else f"--mode {arguments.mode}")
    (bench, ours), (target, theirs) = _resolved(arguments.golden_path), _resolved(arguments.target_path)
    if ours != theirs and None not in (ours, theirs):
        raise unsupported("comparing different steps or ranks", "name the same in -tp and -gp")
    folder = os.path.expanduser(arguments.output_path)
    table = os.path.join(folder, "calls.xlsx")
    earlier = _identity(table)
    code = trainprobe(["compare", "-o", folder, "--", bench, target])
    if _identity(table) in (None, earlier):
        return code
    try:
        print(shutil.copyfile(table, os.path.join(folder, time.strftime("compare_result_%Y%m%d%H%M%S.xlsx"))))
    except OSError as error:
        raise TrainprobeError(f"cannot write to {folder}: {error.strerror}; choose another -o") from error
    return 0


def _identity(path: str) -> tuple[int, int] | None:
    return (os.stat(path).st_ino, os.stat(path).st_mtime_ns) if os.path.isfile(path) else None


def _resolved(path: str) -> tuple[str, tuple[str, ...] | None]:
    """For a path into what PrecisionDebugger wrote: the whole run, and the step and rank that the path names."""
    match = re.fullmatch(
        r"(.*?)(?:/step(\d+)(?:/(?:rank(\d*)|proc\d+)(?:/dump\.json)?)?)?", os.path.abspath(os.path.expanduser(path))
    )
    if match and os.path.isfile(os.path.join(match[1], RUN, "run.json")):
        return os.path.join(match[1], RUN), (match[2], match[3] or "0")
    return path, None
