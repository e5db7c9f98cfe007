"""What can be wrong with one Ascend environment, whatever the other holds."""

from __future__ import annotations

import re

from trainprobe.analysis.config.rows import Row
from trainprobe.store.config import Config

# The releases of torch_npu that each CANN release is published with. From COMPATIBILITY.en.md of
# Ascend/pytorch, as of torch_npu 2.12.0. A release that is not here is not judged.
_TORCH_NPU_BY_CANN = {
    "9.1.0": "2.12.0 2.11.0 2.10.0.post4 2.9.0.post6 2.7.1.post8",
    "9.0.0": "2.9.0.post2 2.8.0.post4 2.7.1.post4",
    "8.5.0": "2.9.0 2.8.0.post2 2.7.1.post2 2.6.0.post5",
    "8.3.RC1": "2.8.0 2.7.1 2.6.0.post3 2.1.0.post17",
    "8.2.RC1": "2.6.0 2.5.1.post1 2.1.0.post13",
    "8.1.RC1": "2.5.1 2.4.0.post4 2.3.1.post6 2.1.0.post12",
    "8.0.0": "2.4.0.post2 2.3.1.post4 2.1.0.post10",
    "8.0.RC3": "2.4.0 2.3.1.post2 2.1.0.post8",
    "8.0.RC2": "2.3.1 2.2.0.post2 2.1.0.post6",
    "8.0.RC1": "2.2.0 2.1.0.post4",
    "7.0.0": "2.1.0",
}
_CANN_FOR = {release: cann for cann, releases in _TORCH_NPU_BY_CANN.items() for release in releases.split()}
_SET_BY_SET_ENV = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "ASCEND_OPP_PATH")


def is_ascend(config: Config) -> bool:
    is_installed = "torch-npu" in (config.packages or {}) or bool({"CANN", "Ascend driver"} & set(config.stack or ()))
    return is_installed or _is_sourced(config)


def _is_sourced(config: Config) -> bool:
    return any((config.variables or {}).get(name) for name in _SET_BY_SET_ENV)


def set_env_rows(config: Config, side: str) -> list[Row]:
    if not is_ascend(config) or _is_sourced(config):
        return []
    message = f"Ascend's set_env.sh was not sourced in {side}: ASCEND_HOME_PATH is not set"
    why = "CANN's libraries and operators are found through it. Source it, then collect again."
    return [Row("error", "set-env-not-sourced", message, why, {f"{side}_env_name": "ASCEND_HOME_PATH"})]


def _release(version: str) -> str:
    return ".".join(re.findall(r"\d+", version)[:3])


def _cann_order(version: str) -> tuple[int, ...] | None:
    """8.0.RC3 comes before 8.0.0. A patch release counts as its base."""
    match = re.match(r"(?i)(\d{1,4})\.(\d{1,4})\.(RC)?(\d{1,4})", version)
    return (int(match[1]), int(match[2]), int(match[4]) if match[3] else 10_000) if match else None


def version_rows(config: Config, side: str) -> list[Row]:
    packages, cann = config.packages or {}, (config.stack or {}).get("CANN", "")
    torch, torch_npu = packages.get("torch"), packages.get("torch-npu", "").partition("+")[0]
    rows = []
    if torch_npu and _release(torch or "") != _release(torch_npu):
        message = f"torch_npu {torch_npu} needs torch {_release(torch_npu)}, and {side} has {torch or 'none'}"
        why = "torch_npu is compiled against one release of PyTorch. Install the pair with the same version."
        rows.append(
            Row("error", "versions-do-not-match", message, why, {"package": "torch-npu", f"{side} version": torch_npu})
        )
    wanted = _CANN_FOR.get(torch_npu, "")
    have, need = _cann_order(cann), _cann_order(wanted)
    if have and need and have != need:
        message = f"torch_npu {torch_npu} is released for CANN {wanted}, and {side} has CANN {cann}"
        why = "Ascend supports only the published pairs, and an older CANN lacks operators that torch_npu calls."
        cells = {"package": "CANN", f"{side} version": cann}
        rows.append(Row("error" if have < need else "warning", "versions-do-not-match", message, why, cells))
    return rows
