"""The fingerprint's passes over a tensor also serve its marginals."""

import numpy as np
import pytest
import torch

from trainprobe.collect.backends.pytorch import fingerprints, marginals


@pytest.mark.parametrize("shape", [(3, 70, 300), (40_000,), (9, 5000)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_they_give_what_separate_passes_give(shape, dtype, monkeypatch):
    monkeypatch.setattr(fingerprints, "CHUNK", 50_000 if len(shape) == 1 else 12_000)
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    taken = fingerprints.Fingerprints()
    by_row = taken.by_row[taken.add(tensor)]
    separate = fingerprints.without_synchronising(tensor, 1 << 20)[0].numpy()
    np.testing.assert_allclose(taken.collect()[0][0], separate, rtol=1e-4, atol=1e-2)
    shared, alone = (marginals.on_device(tensor, 12_000, given) for given in (by_row, None))
    torch.testing.assert_close(shared, alone, rtol=1e-4, atol=1e-3)
