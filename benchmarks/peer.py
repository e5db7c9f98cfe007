"""Where msprobe lives, and how it is set up."""

import json
import os
import pathlib

ROOT = pathlib.Path(__file__).parent.parent
ENVIRONMENT = ROOT / "build/msprobe/bin"
PYTHON, COMMAND = str(ENVIRONMENT / "python"), str(ENVIRONMENT / "msprobe")
# The tests' jobs import trainprobe, which msprobe's environment does not install.
WITH_SOURCE = {"env": {**os.environ, "PYTHONPATH": str(ROOT / "src")}, "cwd": ROOT}


def debugger(folder: pathlib.Path, task: str, steps: list[int]):
    """msprobe's recorder at level `mix`. Only msprobe's own environment can call this."""
    from msprobe.pytorch import PrecisionDebugger

    folder.mkdir(parents=True)
    options = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
    config = {"task": task, "dump_path": str(folder), "rank": [], "step": steps, "level": "mix", task: options}
    (folder / "config.json").write_text(json.dumps(config))
    return PrecisionDebugger(config_path=str(folder / "config.json"))


def dump_of(folder: pathlib.Path, step: int) -> pathlib.Path:
    (dump,) = folder.glob(f"step{step}/*/dump.json")
    return dump
