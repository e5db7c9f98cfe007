"""The part of `--deterministic` that no framework owns."""

from __future__ import annotations

import os
import random

import numpy as np

from trainprobe import devices


def seed_host(seed: int) -> None:
    for device in devices.ACCELERATORS:
        for name, value in device.deterministic_variables:
            os.environ.setdefault(name, value)
    random.seed(seed)
    np.random.seed(seed)
