"""What a script asks of a scheduler: directives such as `#SBATCH`, and the options of `srun`, `mpirun` or Ray."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence

from trainprobe.store.config import Setting

# Slurm's names, which stand for the other schedulers' too.
SIZES = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "ntasks-per-gpu")
MAX_TASKS = 64
_SLURM = {"N": "nodes", "n": "ntasks", "G": "gpus", "tasks-per-node": "ntasks-per-node"}
_MPI = {
    **dict.fromkeys(("n", "np", "c"), "ntasks"),
    **dict.fromkeys(("N", "npernode", "ppn", "perhost"), "ntasks-per-node"),
}
_SPELLINGS = {
    **dict.fromkeys(("sbatch", "srun", "salloc"), _SLURM),
    **dict.fromkeys(("mpirun", "mpiexec"), _MPI),
    "bsub": {"n": "ntasks", "nnodes": "nodes"},
    "pbs": {},
    "ray": {"entrypoint-num-gpus": "gpus"},
}
_RESOURCES = {  # in the value of `--gres`, `-l` or `-gpu`
    "gpus-per-node": r"(?:^|[,:])(?:(?:gres[/:])?[gn]pu(?::[\w.-]+?)??:|n?[gn]pus=|num=)(\d+)(?=$|[,:])",
    "nodes": r"\b(?:select|nodes)=(\d+)",
    "ntasks-per-node": r"\b(?:mpiprocs|ppn)=(\d+)",
}
_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_DIRECTIVE = re.compile(r"\s*#(SBATCH|PBS|BSUB)\s+(.*?)(\s#.*)?")


def directive_settings(text: str, path: str) -> list[Setting]:
    """The job's size. Its name, queue and time limit change nothing that is computed."""
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        if match := _DIRECTIVE.fullmatch(line):
            words = [match[1].lower(), *re.sub("['\"]", "", match[2]).split()]
            for name, value in sizes_in(words):
                found[name] = Setting(f"job.{name}", value, file=os.path.basename(path), line=number)
            if array := re.search(r" (?:--array[= ]|-a ?)([\d,:-]+)", " ".join(words)):
                found["array"] = Setting("job.array", array[1], file=os.path.basename(path), line=number)
    return list(found.values())


def array_tasks(text: str) -> list[str]:
    """The numbers of a job array's tasks, up to one more than MAX_TASKS."""
    lines = (match[2] for line in text.split("\n") if (match := _DIRECTIVE.fullmatch(line)))
    given = re.findall(r"(?:^| )(?:--array[= ]|-a)[ '\"]*([\d,:-]+)", " ".join(lines))
    spans = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?(?::(\d{1,9}))?", "".join(given[-1:]))
    tasks = (n for first, last, step in spans for n in range(int(first), int(last or first) + 1, int(step or 1) or 1))
    return [str(task) for task in itertools.islice(tasks, MAX_TASKS + 1)]


def directive_variables(text: str) -> dict[str, str]:
    lines = (match[2] for line in text.split("\n") if (match := _DIRECTIVE.fullmatch(line)))
    return variables_in([word for line in lines if line.startswith("--export") for word in line.split()])


def slurm_variables(directives: Sequence[Setting]) -> dict[str, str]:
    sizes = {setting.name.removeprefix("job."): setting.value for setting in directives if setting.value.isdecimal()}
    if {"nodes", "ntasks-per-node"} <= sizes.keys() and len(sizes["nodes"] + sizes["ntasks-per-node"]) < 20:
        sizes.setdefault("ntasks", str(int(sizes["nodes"]) * int(sizes["ntasks-per-node"])))
    return {variable: value for name, value in sizes.items() for variable in _VARIABLES.get(name, ())}


def sizes_in(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`words` are those before the program, as in `srun -N2 --gres=gpu:8`."""
    spellings = None
    for word, following in itertools.pairwise([*words, ""]):
        spellings = _SPELLINGS.get(os.path.basename(word), spellings)
        match = re.fullmatch(r"-([NnG])(\d.*)|--?([\w-]+)(?:=(.*))?", word)
        if spellings is None or match is None:
            continue
        name, value = match[1] or match[3], match[2] or match[4] or following
        name = spellings.get(name, name)
        if name in SIZES:
            yield name, value.rpartition(":")[2]  # without the GPU's type
        elif name in ("gres", "l", "gpu"):
            counts = [(size, count[1]) for size, pattern in _RESOURCES.items() if (count := re.search(pattern, value))]
            yield from counts or ([("gpus-per-node", value)] if name == "gres" and "pu" in value else [])


def variables_in(words: Sequence[str]) -> dict[str, str]:
    """As `env A=1`, `docker run --env=A=1`, `srun --export=ALL,A=1` and `mpiexec -genv A 1` set them."""
    found = {}
    for place, word in enumerate(words):
        listed = re.sub(r"^--(export|env)=", "", word)
        is_list = word.startswith("--export=") or words[place - 1] == "--export"
        for item in re.split(r",(?=[A-Za-z_]\w*=)", listed) if is_list else [listed]:
            if match := re.fullmatch(r"(?s)([A-Za-z_]\w*)=(.*)", item):
                found[match[1]] = match[2]
        if word in ("-genv", "-env") and words[place + 2 :] and "=" not in words[place + 1]:
            found[words[place + 1]] = words[place + 2]
    return found
