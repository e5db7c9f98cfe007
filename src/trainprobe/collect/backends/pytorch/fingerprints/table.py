"""The fingerprints of a step's PyTorch tensors. Each takes the way that suits its size and device."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainprobe.collect.backends.pytorch.fingerprints import host
from trainprobe.collect.backends.pytorch.fingerprints.arrays import TorchArrays, extreme_limit, stream_getter, to_numpy
from trainprobe.collect.backends.pytorch.fingerprints.fused import fused_on
from trainprobe.collect.backends.pytorch.internals import undisturbed, without_autocast
from trainprobe.collect.fingerprints.stream import Stream
from trainprobe.collect.fingerprints.table import SMALL, FingerprintTable
from trainprobe.numerics import fingerprint, marginals

_NUMPY_FLOATS = {torch.float32: "float32", torch.float64: "float64"}


def _copied(tensor: torch.Tensor, *, is_own: bool = False) -> NDArray[Any]:
    if tensor.dtype not in _NUMPY_FLOATS and tensor.is_floating_point():
        return to_numpy(tensor.float())
    return to_numpy(tensor if is_own else tensor.clone())


class Fingerprints(FingerprintTable):
    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[Hashable, Stream] = {}
        self._row_marginals: dict[int, NDArray[np.float32]] = {}  # of large host tensors
        self._with_signs: set[int] = set()

    def stream_of(self, tensor: torch.Tensor) -> Stream:
        """The one on which the job's next kernel would read the tensor."""
        key = (device := tensor.device), stream_getter(device)()
        if (stream := self._streams.get(key)) is None:
            stream = self._streams[key] = Stream(TorchArrays(*key), self)
        return stream

    def add(self, tensor: torch.Tensor, *, is_own: bool = False) -> int:
        """`is_own` says that it is not the job's, and that nothing will change it."""
        index, size = self.new(), tensor.numel()
        dtype = _NUMPY_FLOATS.get(tensor.dtype) if 0 < size <= SMALL and tensor.is_cpu else None
        if dtype is not None and tensor.is_contiguous() and not tensor.is_neg():
            # Most tensors of a small model. A copy of their bytes needs no operator.
            values = np.ndarray(tensor.shape, dtype, bytes(host.bytes_of(tensor)))
            self.add_checksum(index, values)
            self.add_values(index, values, extreme_limit(tensor.dtype))
        elif size:
            with undisturbed():
                tensor = tensor.detach() if tensor.requires_grad else tensor
                if tensor.is_complex():
                    tensor = torch.view_as_real(tensor.resolve_conj())
                tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
                if tensor.is_cpu and size <= SMALL:
                    if tensor.is_floating_point():
                        self.checksums[index] = host.checksum(tensor)
                    self.add_values(index, _copied(tensor, is_own=is_own), extreme_limit(tensor.dtype))
                else:
                    with without_autocast():
                        self._add_in_place(index, tensor, is_own)
        return index

    def _add_in_place(self, index: int, tensor: torch.Tensor, is_own: bool) -> None:
        stream, limit = self.stream_of(tensor), extreme_limit(tensor.dtype)
        is_quick = tensor.is_cpu and tensor.is_floating_point() and not stream.arrays.reduced_precision()
        if not tensor.is_cpu:
            is_whole = tensor.numel() <= fingerprint.SKETCH
            if is_whole or not fused_on(tensor.device).read(self, index, tensor, stream.outbox):
                stream.add(index, tensor, limit, is_own=is_own)
        elif is_quick and (found := host.read(tensor, self.rows[index])) is not None:
            self._row_marginals[index], self.checksums[index] = found
        else:
            if tensor.is_floating_point():
                self.checksums[index] = host.checksum(tensor)
            stream.portable.read(index, tensor, limit)

    def add_whole_digest(self, sample: int, tensor: torch.Tensor) -> None:
        """Give a few numbers that were taken of a float tensor the digest of all its bits."""
        index = self.stands_for[sample] = self.new()
        with undisturbed(), without_autocast():
            tensor = tensor.detach().resolve_neg()
            if tensor.is_cpu:
                self.checksums[index] = host.checksum(tensor)
                return
            stream, is_whole = self.stream_of(tensor), tensor.numel() <= fingerprint.SKETCH
            if is_whole or not fused_on(tensor.device).read(self, index, tensor, stream.outbox):
                stream.add(index, tensor, extreme_limit(tensor.dtype), only_bits=True)

    def add_marginals(self, index: int, tensor: torch.Tensor) -> None:
        """On an accelerator they were taken with the fingerprint. In host memory, that would cost a pass."""
        if tensor.is_complex() or not self.needs_marginals(index, tensor.numel()) or not tensor.is_cpu:
            return
        with undisturbed(), without_autocast():
            tensor = tensor.detach().resolve_neg()
            if tensor.numel() <= SMALL:
                self.marginals[index] = np.concatenate(marginals.marginals_of(_copied(tensor)))
            elif (by_row := self._row_marginals.get(index)) is not None:
                self.marginals[index] = np.concatenate([by_row, host.column_marginal(tensor)])

    def is_unchanged(self, index: int, tensor: torch.Tensor) -> bool:
        """For a tensor in host memory. False also where only a new fingerprint can tell."""
        if (known := self.checksums.get(index)) is None or not tensor.is_floating_point() or tensor.is_neg():
            return False
        with undisturbed():
            return host.checksum(tensor.detach()) == known

    def add_signs(self, index: int, tensor: torch.Tensor) -> None:
        """Give a float tensor a digest of which elements are positive."""
        if index in self._with_signs or not tensor.numel():
            return
        self._with_signs.add(index)
        with undisturbed():
            if tensor.is_cpu and tensor.numel() <= SMALL:
                self.digests[index] = fingerprint.digest_of_signs(_copied(tensor.detach()))
            else:
                self.stream_of(tensor).portable.read_signs(index, tensor.detach())

    def settle(self) -> None:
        with undisturbed(), without_autocast():
            while self._streams:  # with each goes all that it holds on the device
                self._streams.popitem()[1].settle()
        super().settle()
