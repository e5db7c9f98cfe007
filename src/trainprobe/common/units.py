"""Amounts as people read and write them."""

from __future__ import annotations

import decimal

LATEST_NS = 2**62


def duration_text(nanoseconds: float) -> str:
    size = abs(nanoseconds)
    if size >= 9.995e8:
        return f"{nanoseconds / 1e9:.2f} s"
    return f"{nanoseconds / 1e6:.3g} ms" if size >= 999_500 else f"{nanoseconds / 1e3:.3g} us"


def size_text(size: float) -> str:
    scale, unit = next(
        pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if max(size, 1) >= pair[0] * 0.9995
    )
    return f"{size / scale:.3g} {unit}"


def memory_text(size: float) -> str:
    """In powers of two, as the frameworks' own messages are."""
    power = max((power for power in range(5) if abs(size) >= 999.5 * 1024 ** (power - 1)), default=0)
    return f"{size / 1024**power:.3g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def milliseconds(nanoseconds: float) -> float:
    return round(nanoseconds / 1e6, 6)


def exact_nanoseconds(microseconds: str) -> int:
    try:
        value = decimal.Decimal(microseconds.strip('" \t')).scaleb(3)
        return round(value) if 0 <= value < LATEST_NS else -1
    except ArithmeticError:
        return -1


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
