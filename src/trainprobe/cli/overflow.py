"""trainprobe overflow"""

from __future__ import annotations

import argparse
import functools
import json
from typing import Any

_EXIT_CODES = {"finite": 0, "non-finite": 1, "inconclusive": 2}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "overflow",
        help="name the call that first made a NaN or Inf",
        description="Name the call that first made a NaN or Inf in a recorded run, and why. Exits with 0 (none "
        "reached a loss, a gradient or a weight), 1 (one did) or 2 (cannot tell).",
        epilog="example: trainprobe record -o runs/nan --steps 40-45 train.py; trainprobe overflow runs/nan",
        allow_abbrev=False,
    )
    parser.add_argument("path", metavar="RUN", help="a run from `trainprobe record` or `trainprobe monitor`")
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout, and the rest on stderr")
    parser.add_argument("--cluster", metavar="ADDRESS", help="read the ranks on this Dask scheduler's workers")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from trainprobe.accuracy.overflow.tracing import trace_run
    from trainprobe.cli.overflow_screen import show_trace
    from trainprobe.pools import cluster_pool, local_pool

    pool = local_pool if arguments.cluster is None else functools.partial(cluster_pool, arguments.cluster)
    trace = trace_run(arguments.path, pool)
    show_trace(trace, stderr=arguments.json)
    if arguments.json:
        print(json.dumps(trace.to_json(), allow_nan=False))
    return _EXIT_CODES[trace.verdict]
