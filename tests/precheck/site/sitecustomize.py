"""A broken installation: in every Python that loads this, the CPU's GELU is the tanh approximation."""

import warnings

import torch

warnings.simplefilter("ignore")
LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("gelu", lambda x, approximate="none": x * torch.sigmoid(1.5957691 * (x + 0.044715 * x**3)), "CPU")
print("sitecustomize was here")
