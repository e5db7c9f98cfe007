"""Telling the command that starts training from those around it."""

from __future__ import annotations

import dataclasses
import os
import re

from trainprobe.formats.shell.values import MARKS

DISTRIBUTED = re.compile(r"torchrun|msrun|deepspeed|accelerate|horovodrun|colossalai|torch\.distributed\.(launch|run)")
_PROGRAM = re.compile(rf"{DISTRIBUTED.pattern}|python[\d.]*|llamafactory-cli|lmf|swift|xtuner|tune|trl|axolotl|.*\.py")
_SHELL = re.compile(r"(ba|z)?sh|.*\.(sh|bash|slurm|sbatch|sub)")
# These run the command that follows their own options.
_WRAPPERS = {
    "env", "sudo", "setsid", "timeout", "stdbuf", "nice", "numactl", "taskset", "command", "uv", "poetry", "conda",
    "srun", "mpirun", "mpiexec", "ray", "docker", "singularity", "apptainer", "nsys", "msprof", "trainprobe",
    "sbatch", "salloc", "jsrun", "ssh", "pdsh", "podman", "enroot", "kubectl", "micromamba", "pixi", "xargs",
}  # fmt: skip
_RUN_A_STRING = {"ssh", "pdsh", "clush", "tmux", "screen", "su", "sbatch", "bsub", "script", "parallel"}
_TOOLS = {
    "pip", "pip3", "git", "wget", "curl", "rsync", "tar", "scp", "apt", "apt-get", "yum", "nvidia-smi",
    "npu-smi", "sed", "grep", "awk", "find", "tee", "hf", "huggingface-cli", "wandb", "sysctl", "module", "alias",
}  # fmt: skip


@dataclasses.dataclass
class Launch:
    words: list[str]
    environment: dict[str, str]
    file: str
    line: int
    is_certain: bool
    folder: str
    wrapper: list[str]  # the words before the program, as in `srun -N 2`


def start_of_launch(words: list[str]) -> int | None:
    """Where the training program or a further script is named, if this command has one."""
    names = [os.path.basename(word) for word in words]
    if "-c" in words[1:2] and _PROGRAM.fullmatch(names[0]):
        return None
    if words[1:3] in (["-m", "pip"], ["-m", "venv"]) or "pip" in names[:2] or "install" in names[:2]:
        return None
    reach = len(words) if names[0] in _WRAPPERS or MARKS.search(words[0]) else 1
    for place, name in enumerate(names[:reach]):
        if "=" not in words[place] and (_PROGRAM.fullmatch(name) or _SHELL.fullmatch(name)):
            return place
    return 0 if MARKS.search(words[0]) and ("-m" in words or has_settings(words)) else None


def quoted_launch(words: list[str]) -> int | None:
    """The word that holds a whole launch, as `ssh`, `tmux` and `sbatch --wrap` take one."""
    if os.path.basename(words[0]) in _RUN_A_STRING:
        for place, parts in enumerate(word.removeprefix("--wrap=").split() for word in words):
            if len(parts) > 1 and start_of_launch(["env", *parts]) is not None:
                return place
    return None


def has_settings(words: list[str]) -> bool:
    """True for a program of the user's own that may be the launch."""
    is_tool = os.path.basename(words[0]) in _TOOLS | _WRAPPERS
    return not is_tool and any(re.match(r"--\w|\+*[\w.]+=", word) for word in words[1:])
