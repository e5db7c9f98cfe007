"""Telling a loopback address from others."""

from __future__ import annotations

import ipaddress


def loopback_address(host: str) -> str | None:
    """None for any other host. A machine's own name may resolve to loopback there, and still be meant for others."""
    try:
        return str(address) if (address := ipaddress.ip_address(host.strip("[]"))).is_loopback else None
    except ValueError:
        return "127.0.0.1" if host.lower() == "localhost" else None
