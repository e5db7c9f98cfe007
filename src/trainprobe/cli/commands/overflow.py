"""trainprobe overflow"""

from __future__ import annotations

import argparse
from typing import Any

from trainprobe.cli import options

_EXIT_CODES = {"finite": 0, "non-finite": 1, "inconclusive": 2}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "overflow",
        help="name the call that first made a NaN or Inf",
        description="Name the call that first made a NaN or Inf in a recorded run, and why. Exits with 0 (none "
        "reached a loss, a gradient or a weight), 1 (one did) or 2 (cannot tell).",
        epilog="example: trainprobe record -o runs/nan --steps 40-45 train.py; trainprobe overflow runs/nan",
    )
    parser.add_argument("path", metavar="RUN", help="a run from `trainprobe record` or `trainprobe monitor`")
    options.add_json(parser)
    options.add_cluster(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainprobe.analysis.overflow.tracing import trace_run
    from trainprobe.cli.screens.overflow import show_trace
    from trainprobe.common.pools import local_pool

    pool = options.pool(arguments, local_pool)
    trace = trace_run(arguments.path, pool)
    show_trace(trace, stderr=arguments.json)
    return options.finish(arguments, trace, _EXIT_CODES[trace.verdict])
