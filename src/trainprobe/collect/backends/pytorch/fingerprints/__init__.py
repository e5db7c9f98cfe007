"""Fingerprints of PyTorch tensors, computed where the tensor lives. Start at `table.py`."""

from trainprobe.collect.backends.pytorch.fingerprints.arrays import reduced_precision as reduced_precision
from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy as to_numpy

CHUNK = 1 << 23
