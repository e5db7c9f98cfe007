"""The data that the jobs train on."""

import torch
from torch.utils.data import TensorDataset


def sentence(length):
    """Token ids from 4 to 63, each one to three above the one before it."""
    return (torch.randint(60, ()) + torch.randint(1, 4, (length,)).cumsum(0)) % 60 + 4


def images(count):
    """Noisy copies of ten patterns, with their classes."""
    patterns, classes = torch.randn(10, 1, 8, 8), torch.randint(10, (count,))
    return TensorDataset(0.5 * patterns[classes] + torch.randn(count, 1, 8, 8), classes)
