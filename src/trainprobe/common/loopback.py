"""Keeping a job whose master address is loopback off the machine's other interfaces."""

from __future__ import annotations

import ipaddress
import sys

# Each library would otherwise listen on the address of the machine's name, or of its first network card.
INTERFACES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"),
    "lo" if sys.platform == "linux" else "lo0",
)


def loopback_address(host: str) -> str | None:
    """None for any other host. A machine's own name may resolve to loopback there, and still be meant for others."""
    try:
        return str(address) if (address := ipaddress.ip_address(host.strip("[]"))).is_loopback else None
    except ValueError:
        return "127.0.0.1" if host.lower() == "localhost" else None
