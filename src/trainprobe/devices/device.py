"""What trainprobe asks of a kind of device."""

from __future__ import annotations

import contextlib
import glob
import importlib
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

FLIGHT_ENTRIES = "256"  # how many collectives a library remembers


class Worker(NamedTuple):
    """One rank of a launched job."""

    failures: Collection[str]  # the kinds of failure for which evidence is kept
    uses_pytorch: bool
    log_folder: str  # for the device's runtime
    dump_folder: str
    flight_folder: str  # for the flight recorder's dump


class Installation(NamedTuple):
    """Where to look for the versions of a device's software."""

    root: str
    variables: Mapping[str, str]
    packages: Mapping[str, str]  # Python's, with their versions


class Device:
    """The defaults suit any accelerator with a module like `torch.cuda`. Override what differs."""

    mindspore_target = ""  # empty if MindSpore does not run on it
    plugin = ""  # the package that adds it to PyTorch
    has_own_profiler = False  # the plug-in has one, and reports allocations to no other
    has_foreach_norm = False
    reduced_type = "tf32"  # its name for the type in which it may multiply float32
    files = ""  # a glob that matches one file for each device of a node
    visible_variable = ""
    interface_variables: tuple[str, ...] = ()  # they choose the network interface for collectives
    deterministic_variables: tuple[tuple[str, str], ...] = ()

    def __init__(self, type: str) -> None:
        self.type = type  # as in `torch.device`

    def torch_module(self) -> Any:
        """`torch.cuda` or its like. None if there is none."""
        return getattr(sys.modules.get("torch"), self.type, None)

    def import_plugin(self) -> None:
        """Before PyTorch 2.5, a plug-in does not load itself."""
        if self.plugin and self.torch_module() is None:
            with contextlib.suppress(ImportError):
                importlib.import_module(self.plugin)

    def has_grouped_mm(self, torch: Any, dtype: Any) -> bool:
        """Whether `torch.nn.functional.grouped_mm` has a kernel here. Elsewhere it loops, and logs every call."""
        return False

    def reduced_precision(self, torch: Any, family: str) -> str | None:
        """The narrower type in which it multiplies float32, if the job allows one. `family` is matmul or conv."""
        return None

    def allow_reduced_precision(self, torch: Any, allowed: bool) -> None:
        pass

    def in_plain_format(self, tensor: Any) -> Any:
        """The tensor, or a copy of it if its memory is not laid out as its strides say."""
        return tensor

    def switches(self, torch: Any) -> dict[str, Any]:
        """PyTorch's settings that change its results. Named alike on every device, so that TF32 pairs with HF32."""
        families = ("matmul", "conv")
        return {f"{family}.allow_tf32": self.reduced_precision(torch, family) == "tf32" for family in families}

    def profiler_options(self, profiler: Any, level: int | None, metrics: str | None) -> dict[str, Any]:
        """For the experimental config of its own profiler, whose module is `profiler`."""
        return {}

    def take_cuda_calls(self) -> bool:
        """Let the vendor's own tool send CUDA calls to this device. Returns whether it does."""
        return False

    def versions(self, installation: Installation) -> dict[str, str]:
        """Of its driver and libraries, by their names. An empty one was not found."""
        return {}

    def launch_variables(self, is_quiet: bool, worker: Worker | None) -> dict[str, str]:
        """Its log levels, and where it keeps the evidence of a failure. `worker` is None for a scheduler."""
        return {}

    def visible_ids_problem(self, value: str) -> str | None:
        """What is wrong with this value of `visible_variable`, and the remedy."""
        return None


def search_files(pattern: str, *globs: str) -> str:
    """The groups of the first match in the first file that has one, joined by dots."""
    for path in (path for wanted in globs for path in sorted(glob.glob(wanted))):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            if match := re.search(pattern, file.read(1 << 16)):
                return ".".join(match.groups())
    return ""
