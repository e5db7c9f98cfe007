"""The part of `--deterministic` that no framework owns."""

from __future__ import annotations

import os
import random

import numpy as np

_DETERMINISTIC_ENVIRONMENT = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "HCCL_DETERMINISTIC": "true",
    "CLOSE_MATMUL_K_SHIFT": "1",
}


def seed_host(seed: int) -> None:
    for name, value in _DETERMINISTIC_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    random.seed(seed)
    np.random.seed(seed)
