"""PyTorch's store for a job on one machine. Left to itself, it listens on every interface, with no authentication.

As a script, it starts torchrun behind such a store. So it imports nothing of trainprobe.
"""

from __future__ import annotations

import runpy
import socket
import sys

import torch.distributed as dist


def open_store(address: str, port: int) -> dist.TCPStore:
    """While it lives, a store that PyTorch opens on that port in this process shares its server."""
    listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    return dist.TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


if __name__ == "__main__":
    store = open_store(sys.argv.pop(1), int(sys.argv.pop(1)))
    runpy.run_module("torch.distributed.run", run_name="__main__", alter_sys=True)
