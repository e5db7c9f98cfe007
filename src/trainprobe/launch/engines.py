"""torchrun and msrun: which one a script needs, and how each is started.

An engine starts worker wrappers in place of the script (see worker_wrapper.py), and gives them the job's
environment, its store or scheduler, and their cores.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Sequence

from trainprobe.errors import TrainprobeError
from trainprobe.launch.plan import Plan
from trainprobe.version import PACKAGE_FOLDER

FRAMEWORKS = {"torchrun": "pytorch", "msrun": "mindspore"}
_MODULES = {"torchrun": "torch.distributed.run", "msrun": "mindspore.parallel.cluster.run"}
_IMPORTS = {
    "msrun": {"mindspore", "mindformers", "mindnlp", "mindcv", "mindone"},
    "torchrun": {"torch", "torch_npu", "transformers", "deepspeed", "megatron", "lightning", "accelerate"},
}
_LAUNCHERS = ("torchrun", "msrun", "torch.distributed.run", "torch.distributed.launch")
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import|import[ \t]+([\w., \t]+))")
# Not as a script's path, which would put its folder first among the places of modules.
_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
_LOOPBACK_STORE = os.path.join(PACKAGE_FOLDER, "collect", "backends", "pytorch", "loopback_store.py")
_FILES_READ = 200
_NO_LIMIT_SECONDS = 2_000_000  # in milliseconds, it still fits the 32 bits of PyTorch's sockets


def interpreter_of(command: Sequence[str]) -> str:
    return command[0] if re.fullmatch(r"python[\d.]*", os.path.basename(command[0])) else sys.executable


def choose_engine(command: Sequence[str], asked: str | None) -> str:
    if nested := next((word for word in command[:3] if os.path.basename(word) in _LAUNCHERS), None):
        raise TrainprobeError(
            f"`launch` starts {os.path.basename(nested)} itself; name only the script and its options"
        )
    installed = [engine for engine in FRAMEWORKS if importlib.util.find_spec(_MODULES[engine].partition(".")[0])]
    engine = asked or _engine_set_in(command, installed) or _engine_in(command) or (installed or ["torchrun"])[0]
    is_own_python = os.path.dirname(interpreter_of(command)) == os.path.dirname(sys.executable)
    if is_own_python and engine not in installed:
        raise TrainprobeError(
            f"{engine} needs `{_MODULES[engine].partition('.')[0]}`, which {sys.executable} does not have; run "
            "trainprobe in the job's environment, or choose the other `--engine`"
        )
    return engine


def _engine_set_in(command: Sequence[str], installed: list[str]) -> str | None:
    """By a `framework` setting, as the trainer's: on the command line, or else in a YAML file that it names."""
    if not any("framework" in word.lower() or word.lower().endswith((".yaml", ".yml")) for word in command[1:]):
        return None  # reading YAML would slow every start
    from trainprobe.common.redaction import Redactor
    from trainprobe.formats.settings.arguments import plain_name
    from trainprobe.formats.settings.files import command_line_settings

    engines = {framework: engine for engine, framework in FRAMEWORKS.items()}
    settings = [(plain_name(s.name), s.value) for s in command_line_settings(command, Redactor({}))]
    named = (engines.get(str(value).strip().lower()) for name, value in settings if name == "framework")
    # run_mindformer.py knows a file of MindSpore Transformers by this key, and trains it on MindSpore if it can.
    has_key = any(name == "train_dataset.dataloader.type" for name, _ in settings)
    is_mindformers = has_key and "run_mindformer.py" in map(os.path.basename, command)
    return next(filter(None, named), "msrun" if is_mindformers and "msrun" in installed else None)


def _engine_in(command: Sequence[str]) -> str | None:
    """By the script's imports, or else by those of the files beside it that it names."""
    level = [word for word in command if word.endswith((".py", ".sh"))][:1]
    if not level and "-m" in command[:-1]:
        module = command[list(command).index("-m") + 1].replace(".", "/")
        level = [f"{module}.py", f"{module}/__main__.py"]
    roots = [os.path.dirname(level[0]), ""] if level else []
    seen: set[str] = set()
    while level := [path for path in dict.fromkeys(level) if path not in seen and os.path.isfile(path)][:_FILES_READ]:
        seen.update(level)
        texts = "\n".join(map(_text_of, level))
        listed = (names for match in _IMPORT.findall(texts) for names in "".join(match).split(","))
        modules = {names.split()[0] for names in listed if names.strip()}
        for engine, packages in _IMPORTS.items():
            if packages & {module.partition(".")[0] for module in modules}:
                return engine
        names = [module.replace(".", "/") + end for module in sorted(modules) for end in (".py", "/__init__.py")]
        names += re.findall(r"(?<![\w./-])[\w./-]+\.py\b", texts)
        level = [os.path.join(root, name) for name in names for root in roots] if len(seen) < _FILES_READ else []
    return None


def _text_of(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(1 << 20)
    except OSError:
        return ""


def engine_command(plan: Plan, nodes: int, private: str, wrapper: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command, and the variables that only the engine gets."""
    start = [interpreter_of(plan.command), "-m", _MODULES[plan.engine]]
    if plan.engine == "torchrun":
        # The nodes have met by now, and only have PyTorch to import.
        timeout = _NO_LIMIT_SECONDS if plan.timeout < 0 else min(max(int(plan.timeout), 600), _NO_LIMIT_SECONDS)
        options = [f"--nnodes={nodes}", f"--nproc_per_node={plan.local_workers}", f"--rdzv_conf=timeout={timeout}"]
        # torchrun would also read a platform's PET_ variables, which the launcher has acted on.
        options += ["--rdzv_backend=static", "--rdzv_endpoint=", "--max_restarts=0"]
        if plan.loopback and plan.node == 0:
            start[1:] = ["-c", _RUN_FILE, _LOOPBACK_STORE, plan.loopback, str(plan.port)]
        wrapper, variables = ["--no_python", sys.executable, *wrapper], {}
    else:
        timeout = -1 if plan.timeout < 0 else min(max(int(plan.timeout), 60), _NO_LIMIT_SECONDS)
        options = [f"--worker_num={plan.workers}", f"--local_worker_num={plan.local_workers}"]
        options += [f"--cluster_time_out={timeout}", "--join=False"]
        os.symlink(sys.executable, os.path.join(private, "python"))  # msrun runs whatever PATH has by that name
        wrapper, variables = ["python", *wrapper], {"PATH": private + os.pathsep + os.environ.get("PATH", os.defpath)}
    options += [f"--node_rank={plan.node}", f"--master_addr={plan.address}", f"--master_port={plan.port}"]
    return [*start, *options, f"--log_dir={private}", *plan.engine_options, *wrapper], variables


def local_rank_of(engine: str, variables: dict[str, str]) -> int | None:
    """None for MindSpore's scheduler."""
    if engine == "torchrun":
        return int(variables["LOCAL_RANK"])
    return None if variables.get("MS_ROLE") == "MS_SCHED" else int(variables["DEVICE_ID"])


def corrections(plan: Plan, rank: int | None, restarts: int) -> dict[str, str]:
    """The variables in which a worker must differ from what the engine gave its worker wrapper."""
    variables = {"PATH": os.environ.get("PATH", os.defpath), "TRAINPROBE_RESTART_COUNT": str(restarts)}
    if plan.engine == "torchrun":
        variables |= {"TORCHELASTIC_RESTART_COUNT": str(restarts), "TORCHELASTIC_MAX_RESTARTS": str(plan.max_restarts)}
    elif rank is not None:  # msrun numbers the ranks as if all nodes were of one size
        variables |= {"MS_NODE_ID": str(rank), "RANK_ID": str(rank)}
    return variables
