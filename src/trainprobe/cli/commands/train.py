"""trainprobe train"""

from __future__ import annotations

import argparse
import os
from typing import Any

from trainprobe.cli import options
from trainprobe.errors import TrainprobeError
from trainprobe.findings import Finding
from trainprobe.numerics.degrees import MAX_WORKERS

_FLAGS = {
    "mode": ("1", "1 means eager (PyNative) mode, which is the only one supported"),
    "run_mode": ("train", "train is the only run mode supported"),
    "use_parallel": ("true|false", "false ignores the parallelism section, and trains on one process"),
    "output_dir": ("DIR", "the folder for checkpoints, TensorBoard and the data cache (default: output)"),
    "seed": ("N", "the seed for the initial weights and the order of the data"),
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="pretrain a Llama, Qwen3 or DeepSeek-V3 model from one YAML file",
        description="Pretrain a model with the settings in a YAML file. An option overrides the file, unless its value "
        "is None, and --SECTION.KEY overrides any other key. To use several workers, start this command with "
        "`trainprobe launch`, torchrun or msrun.",
        usage="trainprobe train --config X.yaml [options] [--SECTION.KEY VALUE ...]",
        epilog="example: trainprobe train --config examples/pretrain.yaml --training.steps 20",
    )
    parser.add_argument("--config", required=True, metavar="X.yaml", help="the settings; see examples/pretrain.yaml")
    for name, (metavar, text) in _FLAGS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=text)
    parser.add_argument(
        "--dry-run", "--dry_run", action="store_true", help="only print the layout and each rank's memory"
    )
    parser.add_argument(
        "--world-size",
        "--world_size",
        "--worker-num",
        type=int,
        metavar="N",
        help="the number of workers that --dry-run plans for",
    )
    parser.add_argument("--as-mindformers", action="store_true", help=argparse.SUPPRESS)  # from run_mindformer.py
    options.add_json(parser)
    # A failure in training keeps its traceback: it is what `trainprobe diagnose` reads.
    parser.set_defaults(run=run, other_words=[], shows_tracebacks=True)


def run(arguments: argparse.Namespace) -> int:
    from trainprobe.collect import preparing
    from trainprobe.train.config.loading import Settings, parse_overrides
    from trainprobe.train.dry_run import dry_run
    from trainprobe.train.plan import place_in_job, wants_mindspore
    from trainprobe.train.trainer import Trainer

    overrides = {name: getattr(arguments, name) for name in _FLAGS} | parse_overrides(arguments.other_words)
    if arguments.as_mindformers and wants_mindspore(Settings(arguments.config, overrides)):
        overrides["framework"] = "mindspore"
    world = arguments.world_size
    if world is not None and not arguments.dry_run:
        raise TrainprobeError(f"--world-size is for --dry-run; to train, use `trainprobe launch --worker-num {world}`")
    if world is not None and not 1 <= world <= MAX_WORKERS:
        raise TrainprobeError(f"--world-size {world} is out of range; give 1 to {MAX_WORKERS:,}")
    findings: list[Finding] = []
    with options.keeping_stdout(arguments):
        if arguments.dry_run:
            sizes = (("pytorch", "WORLD_SIZE"), ("mindspore", "MS_WORKER_NUM"))
            started = (place_in_job(name)[1] for name, variable in sizes if variable in os.environ)
            findings, result = dry_run(Settings(arguments.config, overrides), world or next(started, None))
        else:
            result = {"steps": list(map(vars, Trainer(arguments.config, overrides=overrides).train()))}
    if arguments.json and not preparing.place_in_job().rank:
        options.print_json(findings, **result)
    return 0
