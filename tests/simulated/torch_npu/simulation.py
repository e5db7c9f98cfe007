"""What the simulated device has done, and switches for the habits of real ones."""

import contextlib

from torch_npu._library import library, state

DEFAULTS = {"silent_hf32": False, "no_float64": False, "poison": None, "late_copies": True, "unsupported": ()}
_switches = dict(DEFAULTS)


def counts():
    """Totals since the process started.

    kernels: launches. A view is none, a `_foreach` operator is one for each tensor, and a graph's replay is one.
    to_device, to_host: copies. `item()` is one to the host.
    synchronisations: waits of the host, also for a blocking copy either way and for a shape that depends on values.
    unordered_reads: reads of a storage that another stream wrote last, with no event or wait in between.
    live_bytes, peak_bytes: device memory, in blocks of 512 bytes.
    """
    return {name: getattr(state, name) for name in state.COUNTS}


def reset_peak():
    state.peak_bytes = state.live_bytes


def configure(**switches):
    """Sets some switches, and leaves the others.

    silent_hf32: products and convolutions round to HF32 whatever `allow_hf32` says.
    no_float64: a cast to float64 gives float32.
    poison: the byte with which new memory is filled, or None. 255 gives NaN in every float type.
    late_copies: a non-blocking copy to the host lands only when the host waits for its stream.
    unsupported: pairs such as `("take", torch.bfloat16)`. That aten operator raises for a tensor of that dtype.
    """
    if unknown := switches.keys() - DEFAULTS.keys():
        raise TypeError(f"There is no switch named {unknown.pop()}.")
    _switches.update(switches)
    for name in ("silent_hf32", "no_float64", "late_copies"):
        setattr(state, name, bool(_switches[name]))
    state.poison = -1 if _switches["poison"] is None else _switches["poison"]
    library.simulated_clear_unsupported()
    for operator, dtype in _switches["unsupported"]:
        library.simulated_add_unsupported(operator.encode(), str(dtype).removeprefix("torch.").encode())


@contextlib.contextmanager
def configured(**switches):
    """As `configure`, for the length of a block."""
    before = dict(_switches)
    configure(**switches)
    try:
        yield
    finally:
        configure(**before)


configure()
