"""The `hccl` back end: gloo on the loopback address. `csrc/collectives.cpp` lets it take device tensors."""

import torch.distributed as dist


def _create(store, rank, size, timeout):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, rank, size, options)


def is_hccl_available():
    return True


def register():
    dist.Backend.register_backend("hccl", _create, devices=["npu"])
    dist.is_hccl_available = is_hccl_available
