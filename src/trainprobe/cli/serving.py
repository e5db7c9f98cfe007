"""--serve and --control, for the commands that run beside a job."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
from collections.abc import Callable
from typing import Any

from trainprobe.errors import TrainprobeError, notify


def add_options(parser: Any) -> None:
    parser.add_argument("--serve", metavar="[HOST:]PORT", help="serve Prometheus metrics (default host: 127.0.0.1)")
    parser.add_argument(
        "--control",
        action="store_true",
        default=None,
        help="also accept `trainprobe watch` requests at that address; they must carry the job's token",
    )


def listen(
    arguments: argparse.Namespace, *, only_this_node: bool = True
) -> Callable[[str], contextlib.AbstractContextManager[None]]:
    """Takes the port now, so that a busy one is told before the job starts. Returns what serves a run."""
    if arguments.serve is None:
        if arguments.control:
            raise TrainprobeError("`--control` needs an address; add `--serve HOST:PORT`")
        return lambda location: contextlib.nullcontext()
    from trainprobe.analysis.watch.heartbeats import RunFolder
    from trainprobe.analysis.watch.server import Server
    from trainprobe.store.folder import open_folder

    server = Server(arguments.serve, takes_orders=bool(arguments.control))

    def serve(location: str) -> contextlib.AbstractContextManager[None]:
        notify(f"serving {server.url}/metrics")
        source = RunFolder(open_folder(location), platform.node() if only_this_node else None)
        return server.serving(source, os.path.basename(os.path.abspath(location)))

    return serve
