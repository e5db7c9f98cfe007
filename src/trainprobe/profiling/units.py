"""Amounts as people read them."""

from __future__ import annotations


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


def milliseconds(nanoseconds: float) -> float:
    return round(nanoseconds / 1e6, 6)
