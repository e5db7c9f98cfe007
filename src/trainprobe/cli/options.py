"""Options that several commands have, so that they read and act the same in each."""

from __future__ import annotations

import argparse
import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainprobe.common.pools import OpenPool

_SEED = 1234


def add_json(parser: Any, default: bool | None = False) -> None:
    words = "print one JSON object on stdout, and the rest on stderr"
    parser.add_argument("--json", action="store_true", default=default, help=words)


def add_cluster(parser: Any) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help="read the ranks on this Dask scheduler's workers")


def pool(arguments: argparse.Namespace, local: OpenPool) -> OpenPool:
    from trainprobe.common.pools import cluster_pool

    return local if arguments.cluster is None else functools.partial(cluster_pool, arguments.cluster)


def add_seeding(parser: Any) -> None:
    parser.add_argument("--deterministic", action="store_true", help="seed everything, and use deterministic kernels")
    parser.add_argument("--seed", type=int, metavar="N", help=f"as --deterministic, with this seed (default: {_SEED})")


def seed(arguments: argparse.Namespace) -> int | None:
    return _SEED if arguments.seed is None and arguments.deterministic else arguments.seed
