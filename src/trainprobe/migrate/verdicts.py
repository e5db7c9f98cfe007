"""What the support table says of one call, in source or in a recorded run."""

from __future__ import annotations

from trainprobe.migrate.places import Place
from trainprobe.migrate.support import Release

DTYPE_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64", "int": "int32"}
DTYPE_ALIASES |= {"short": "int16", "cfloat": "complex64", "cdouble": "complex128"}
_TRY_IT = "Run `trainprobe precheck` on the NPU to see whether it works there."
_READ_IT = "Read the note on it in torch_npu's support table."


def api_verdict(name: str, release: Release, offset: int = 0) -> Place | None:
    api = release.api(name)
    if api is None:
        return Place(offset, "info", "unknown-api", f"`{name}` is not in the support table", _TRY_IT, name)
    if not api.is_supported:
        if name.startswith("torch.backends."):
            return Place(offset, "warning", "unsupported-api", f"`{name}` has no effect on an NPU", "Remove it.", name)
        advice = "Use `DistributedDataParallel`." if "DataParallel" in name else "Replace it, or run it on the CPU."
        return Place(offset, "error", "unsupported-api", f"`{name}` is not supported", advice, name)
    if "inference-only" in api.limits:
        return Place(offset, "warning", "limited-api", f"`{name}` is supported for inference only", _READ_IT, name)
    if "cpu-fallback" in api.limits:
        advice = "`trainprobe profile` on the NPU shows what that costs."
        return Place(offset, "warning", "limited-api", f"`{name}` may fall back to the CPU", advice, name)
    if api.limits:
        return Place(offset, "info", "limited-api", f"`{name}` is supported with limits", _READ_IT, name)
    return None


def dtype_verdict(name: str, dtype: str, release: Release, offset: int = 0) -> Place | None:
    api = release.api(name)
    if api is None or not api.dtypes or dtype in api.dtypes:
        return None
    advice = f"The table lists {', '.join(api.dtypes)}. {_TRY_IT}"
    return Place(offset, "warning", "unsupported-dtype", f"`{name}` is not listed as supporting {dtype}", advice, name)
