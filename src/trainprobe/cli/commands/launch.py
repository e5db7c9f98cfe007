"""trainprobe launch"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from trainprobe.cli import options
from trainprobe.errors import TrainprobeError

if TYPE_CHECKING:
    from trainprobe.launch.plan import Plan

_MODES = ("general", "performance", "diagnosis")
_ENGINES = {"torchrun": "torchrun", "pytorch": "torchrun", "torch": "torchrun", "msrun": "msrun", "mindspore": "msrun"}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="start a distributed job, and explain why it failed",
        description="Start this node's workers with torchrun or msrun, and write a log for each. "
        "If the job fails, name the rank that failed first, and why. The exit code is the job's.",
        usage="trainprobe launch [--mode general|performance|diagnosis] [options] [--] COMMAND...",
        epilog="example: trainprobe launch --worker-num 8 train.py --config model.yaml",
    )

    add = functools.partial(_add_option, parser.add_argument_group("the cluster"))
    count: dict[str, Any] = {"type": int, "metavar": "N"}
    add("--worker-num", **count, help="the number of workers on all nodes (default: one per local device)")
    add("--local-worker-num", "--nproc-per-node", **count, help="the number of workers on this node (default: all)")
    add("--nnodes", **count, help="the number of nodes, if all are of one size; replaces --worker-num")
    add("--node-rank", metavar="N", help="this node's number, from 0 (default: $NODE_RANK)")
    add("--master-addr", default="127.0.0.1", metavar="HOST", help="the address of node 0 (default: 127.0.0.1)")
    add("--master-port", type=int, default=8118, metavar="PORT", help="its port (default: 8118)")
    seconds: dict[str, Any] = {"type": _seconds, "metavar": "S"}
    add(
        "--cluster-time-out",
        **seconds,
        default=7200,
        help="the seconds to wait for all nodes to join (default: 7200; -1 for no limit)",
    )
    add(
        "--engine",
        type=_engine,
        metavar="torchrun|msrun",
        help="the launcher to use (default: the one of the script's framework)",
    )
    add(
        "--engine-option",
        action="append",
        metavar="WORD",
        help="pass WORD to the engine, as in --engine-option=--bind_core=True",
    )
    add("--force", action="store_true", help="start even if the checks of devices, layout or nodes fail")
    add = functools.partial(_add_option, parser.add_argument_group("the job"))
    add("--mode", type=_mode, metavar="MODE", help="general (default), performance or diagnosis")
    add("--diagnosis-types", metavar="LIST", help="any of crash,hang,numerics,memory (default: all)")
    add("--join", type=_truth, default=True, metavar="true|false", help="wait for the job (default: true)")
    add("--max-restarts", **count, default=0, help="restart all workers after a failure, up to N times (default: 0)")
    add(
        "--hang-timeout", **seconds, help="end the job after S seconds without progress (default: only report the hang)"
    )
    add = functools.partial(_add_option, parser.add_argument_group("the logs"))
    add(
        "--log-dir",
        default="output/msrun_log",
        metavar="DIR",
        help="a folder, or a URL such as s3://... (default: output/msrun_log)",
    )
    add("--job-id", metavar="ID", help="use the log layout of ModelArts, in the folder modelarts-job-ID")
    add("--show-ranks", metavar="RANKS", help="the ranks whose output is shown, as in 0,8 or none (default: all)")
    live = parser.add_argument_group("watching the job")
    either = live.add_mutually_exclusive_group()
    either.add_argument(
        "--watch", metavar="RUN", help="write each rank's step time and loss to RUN, for `trainprobe watch`"
    )
    either.add_argument("--monitor", metavar="RUN", help="like --watch, with all the metrics of `trainprobe monitor`")
    options.add_serving(live)
    live.add_argument("--overwrite", action="store_true", help="replace RUN if it exists")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a .py script, or a program")
    parser.set_defaults(run=run)


def _add_option(group: Any, *names: str, **settings: Any) -> None:
    """msrun writes its options with underscores."""
    group.add_argument(*names, **settings)
    if hidden := [f"--{name[2:].replace('-', '_')}" for name in names if "-" in name[2:]]:
        settings |= {"dest": names[0][2:].replace("-", "_"), "help": argparse.SUPPRESS}
        group.add_argument(*hidden, **{**settings, "default": argparse.SUPPRESS})


def _choice(text: str, choices: dict[str, Any], shown: str) -> Any:
    if text.strip().lower() not in choices:
        raise argparse.ArgumentTypeError(f"{text!r} is not {shown}")
    return choices[text.strip().lower()]


def _truth(text: str) -> Any:
    return _choice(
        text, {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}, "true or false"
    )


def _mode(text: str) -> Any:
    return _choice(text, {mode: mode for mode in _MODES}, "general, performance or diagnosis")


def _engine(text: str) -> Any:
    return _choice(text, _ENGINES, "torchrun or msrun")


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", text) or not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _from_variable(name: str, parse: Any) -> Any:
    try:
        return parse(os.environ[name]) if os.environ.get(name) else None
    except argparse.ArgumentTypeError as error:
        raise TrainprobeError(f"{name}: {error}; correct it") from error


def run(arguments: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise TrainprobeError("launch needs Linux; start the job with torchrun, then use `trainprobe diagnose`")
    from trainprobe.launch.launcher import Launcher

    plan = _plan(arguments)
    with contextlib.ExitStack() as afterwards:
        code = Launcher(plan, joins=arguments.join).run(_watching(plan, arguments, afterwards))
    if code == 128 + signal.SIGINT:  # so that a shell's loop ends too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
    return code


def _watching(
    plan: Plan, arguments: argparse.Namespace, afterwards: contextlib.ExitStack
) -> Callable[[], AbstractContextManager[object]]:
    """Gives the workers the monitor. Returns what runs beside them."""
    location = arguments.monitor if arguments.watch is None else arguments.watch
    if location is None:
        if given := [name for name in ("serve", "control", "overwrite") if getattr(arguments, name)]:
            raise TrainprobeError(f"`--{given[0]}` applies only to a watched job; add `--watch RUN`")
        return contextlib.nullcontext
    from trainprobe.api.collecting import monitor_settings
    from trainprobe.collect.collectors import CollectorPlan
    from trainprobe.collect.preparing import PreparedRun
    from trainprobe.common.variables import ENVIRONMENT_VARIABLE

    settings, serve = monitor_settings(location, light=arguments.watch is not None), options.listen(arguments)
    prepared = PreparedRun(settings, plan.command, overwrite=arguments.overwrite)
    afterwards.callback(prepared.close)
    if not prepared.is_written:
        return contextlib.nullcontext
    plan.variables[ENVIRONMENT_VARIABLE] = CollectorPlan.joined_by(settings).to_text()
    return lambda: serve(settings.run)


def _plan(arguments: argparse.Namespace) -> Plan:
    from trainprobe.common.spans import parse_spans
    from trainprobe.launch.engines import choose_engine
    from trainprobe.launch.plan import Plan

    command = _command(
        [sys.executable, "-m", *arguments.module, *arguments.command] if arguments.module else arguments.command
    )
    workers, local_workers = _counts(arguments)
    mode, types = _mode_and_types(arguments)
    if arguments.job_id is not None and not re.fullmatch(r"\w[\w.-]{0,127}", arguments.job_id):
        raise TrainprobeError("`--job-id` becomes part of file names; use only letters, digits, dots and dashes")
    if not arguments.log_dir:
        raise TrainprobeError("LOG_DIR is empty; name a folder")
    if arguments.max_restarts < 0:
        raise TrainprobeError("`--max-restarts` is negative; give 0 or more")
    if arguments.hang_timeout is not None and 0 <= arguments.hang_timeout < 2:
        raise TrainprobeError(
            "`--hang-timeout` is too short to detect a hang; give 2 seconds or more, or -1 for no limit"
        )
    shown = arguments.show_ranks
    return Plan(
        command=command,
        engine=choose_engine(command, arguments.engine or _from_variable("TRAINPROBE_ENGINE", _engine)),
        workers=workers,
        local_workers=local_workers,
        node=_node_rank(arguments.node_rank, workers, local_workers),
        address=arguments.master_addr.strip(),
        port=arguments.master_port,
        timeout=arguments.cluster_time_out,
        log_dir=arguments.log_dir,
        mode=mode,
        types=types,
        job_id=arguments.job_id,
        max_restarts=arguments.max_restarts,
        hang_timeout=arguments.hang_timeout,
        shown_ranks=None if shown is None else [] if shown.lower() == "none" else parse_spans(shown, "--show-ranks"),
        engine_options=arguments.engine_option or [],
        force=arguments.force,
    )


def _command(words: list[str]) -> list[str]:
    from trainprobe.collect.job import resolve_command

    words = words[1:] if words[:1] == ["--"] else words
    if len(words) == 1 and not os.path.exists(words[0]):  # msrun_launcher.sh's form. No shell ever sees it.
        try:
            words = shlex.split(re.sub(r"\\\r?\n", " ", words[0]))
        except ValueError as error:
            raise TrainprobeError(f"cannot split the command ({error}); check its quotes") from error
    if not words:
        raise TrainprobeError("no command to run; add one, as in `trainprobe launch --worker-num 8 train.py`")
    return resolve_command(words)


def _counts(arguments: argparse.Namespace) -> tuple[int, int]:
    from trainprobe.launch.checks.preflight import count_devices

    total, local, nodes = arguments.worker_num, arguments.local_worker_num, arguments.nnodes
    if nodes is not None and nodes < 1:
        raise TrainprobeError(f"--nnodes {nodes} is out of range; give 1 or more")
    if local is None:
        local = (count_devices() or 1) if total is None else total // (nodes or 1)
    if total is not None and nodes is not None and total != nodes * local:
        raise TrainprobeError(
            f"{nodes} nodes of {local} workers do not make {total} workers; "
            "if the nodes differ in size, leave out `--nnodes`"
        )
    return local * (nodes or 1) if total is None else total, local


def _node_rank(given: str | None, workers: int, local_workers: int) -> int:
    is_alone = workers <= local_workers
    text = ((given or "") if is_alone else given or os.environ.get("NODE_RANK", "")).strip()
    if text in ("", "-1"):  # -1 is msrun's "not set"
        if is_alone:
            return 0
        raise TrainprobeError(
            f"NODE_RANK is not set, and this node has only {local_workers} of the {workers} workers; give node 0 "
            "--node-rank 0, the next one 1, and so on"
        )
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise TrainprobeError(f"NODE_RANK {text[:40]!r} is not a valid node number; number the nodes from 0")
    return int(text)


def _mode_and_types(arguments: argparse.Namespace) -> tuple[str, list[str]]:
    from trainprobe.store.worker_agent import TYPES

    asked = arguments.diagnosis_types
    mode = arguments.mode or ("diagnosis" if asked is not None else _from_variable("TRAINPROBE_MODE", _mode))
    if mode != "diagnosis":
        if asked is not None:
            raise TrainprobeError(
                f"`--diagnosis-types` has no effect in {mode} mode; remove it, or use `--mode diagnosis`"
            )
        return mode or "general", []
    chosen = set(TYPES if asked is None else re.findall(r"[^\s,;]+", asked.lower()))
    if not chosen or chosen - set(TYPES):
        raise TrainprobeError(f"cannot read --diagnosis-types {asked!r}; choose from {', '.join(TYPES)}")
    return mode, [name for name in TYPES if name in chosen]
