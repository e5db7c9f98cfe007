"""What a configuration keeps of a tensor."""

from __future__ import annotations

import base64
from collections.abc import Collection

import torch

from trainprobe.collect.backends.pytorch.arguments import Named
from trainprobe.collect.backends.pytorch.fingerprints.arrays import extremes
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_function_modes
from trainprobe.collect.backends.pytorch.record.tensor_registry import dtype_name, local, readable
from trainprobe.numerics import fingerprint
from trainprobe.store.config import TensorSummary

_SAMPLE = 4096


def summarise(tensors: Named, buffers: Collection[str] = ()) -> dict[str, TensorSummary]:
    summaries = {name: TensorSummary(dtype=dtype_name(t.dtype), is_buffer=name in buffers) for name, t in tensors}
    fingerprints = Fingerprints()
    with without_function_modes(), torch.no_grad():
        read = [(summaries[name], local(tensor)) for name, tensor in tensors if readable(local(tensor))]
        for summary, tensor in read:
            summary.shape = list(tensor.shape)
            fingerprints.add(tensor)
            if tensor.numel() and not tensor.is_complex():
                with undisturbed():
                    _add_statistics(summary, tensor.detach())
        rows, digests, *_ = fingerprints.collect(range(len(read)))
    for (summary, _), row, digest in zip(read, rows, digests, strict=True):
        summary.norm, summary.digest = float(row[fingerprint.NORM]), int(digest)
        summary.fingerprint = base64.b64encode(row.astype("<f4").tobytes()).decode()
    return summaries


def _add_statistics(summary: TensorSummary, tensor: torch.Tensor) -> None:
    """msprobe keeps these, and a pack may be compared with one of its packs."""
    is_usual = tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
    values = tensor if is_usual else tensor.float()
    summary.min, summary.max = map(float, extremes(values))
    summary.mean = float(values.mean())
    if is_usual and summary.min != summary.max:
        while tensor.dim() > 1 and tensor.numel() // len(tensor) >= _SAMPLE:
            tensor = tensor[0]
        sample = tensor[:_SAMPLE].reshape(-1)[:_SAMPLE]
        fits = [
            dtype for dtype in (torch.bfloat16, torch.float16) if torch.equal(sample.to(dtype).to(sample.dtype), sample)
        ]
        summary.fits = dtype_name(fits[0]) if fits and fits[0] != tensor.dtype and bool(sample.frac().any()) else ""
