"""Environment variables, installed packages, and the versions of the device's software. No program is run."""

from __future__ import annotations

import functools
import glob
import os
import platform
import re
import sys
from collections.abc import Mapping

from trainprobe.common.redaction import Redactor
from trainprobe.store.config import Config, package_name

ROOT = "/"
_ASCEND = "usr/local/Ascend"


def describe_environment(variables: Mapping[str, str], redactor: Redactor) -> Config:
    return Config(
        variables={name: redactor.variable(name, value) for name, value in sorted(variables.items())},
        packages=dict(_packages(tuple(sys.path))),
        stack={"Python": platform.python_version(), **_ascend(variables), **_nvidia(variables)},
    )


@functools.lru_cache(maxsize=1)
def _packages(search_path: tuple[str, ...]) -> dict[str, str]:
    import importlib.metadata

    found: dict[str, str] = {}
    for distribution in importlib.metadata.distributions(path=list(search_path)):
        try:
            # Not `.metadata`, which parses each package's whole README.
            text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        except (OSError, ValueError):
            continue
        name, version = (re.search(rf"(?m)^{field}: *(\S+)", text) for field in ("Name", "Version"))
        if name and version:
            found.setdefault(package_name(name[1]), version[1])  # the first on the path is the one imported
    return dict(sorted(found.items()))


def _search(pattern: str, *paths: str) -> str:
    """The groups of the first match in the first file that has one, joined by dots."""
    for path in (path for wanted in paths for path in sorted(glob.glob(wanted))):
        try:
            with open(path, errors="replace") as file:
                if match := re.search(pattern, file.read(1 << 16)):
                    return ".".join(match.groups())
        except OSError:
            continue
    return ""


def _ascend(variables: Mapping[str, str]) -> dict[str, str]:
    version = r"(?mi)^version=\s*\"?([\w.+-]+)"
    drivers = [
        _search(r"(?m)^Driver_Install_Path_Param=(\S+)", os.path.join(ROOT, "etc/ascend_install.info")),
        os.path.join(ROOT, _ASCEND),
    ]
    bases = [os.path.join(ROOT, _ASCEND), os.path.join(variables.get("HOME", ROOT), "Ascend")]
    homes = [variables.get(name, "") for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")]
    homes += [f"{base}/{name}" for base in bases for name in ("cann", "ascend-toolkit/latest", "nnae/latest")]
    found = {
        f"Ascend {part}": _search(version, *(f"{glob.escape(base)}/{part}/version.info" for base in drivers if base))
        for part in ("driver", "firmware")
    }
    home = glob.escape(next((home for home in homes if os.path.isdir(home)), ""))
    if home:
        found["CANN"] = _search(
            version,
            f"{home}/*-linux/ascend_toolkit_install.info",
            f"{home}/ascend_*_install.info",
            f"{home}/*/ascend_*_install.info",
        )
        for label, part in (("CANN operators", "opp"), ("CANN kernels", "opp_kernel"), ("HCCL", "hccl")):
            found[label] = _search(version, f"{home}/{part}/version.info", f"{home}/share/info/{part}/version.info")
        found["CANN operators"] = _search(version, f"{home}/*-linux/ascend_ops_install.info") or found["CANN operators"]
    return {name: value for name, value in found.items() if value}


def _nvidia(variables: Mapping[str, str]) -> dict[str, str]:
    home = glob.escape(variables.get("CUDA_HOME") or variables.get("CUDA_PATH") or os.path.join(ROOT, "usr/local/cuda"))
    includes = [f"{home}/include", os.path.join(ROOT, "usr/include"), os.path.join(ROOT, "usr/include/*-linux-gnu")]

    def defined(header: str, *macros: str) -> str:
        pattern = r"[\s\S]*?".join(rf"#define {macro}\s+(\d+)" for macro in macros)
        return _search(pattern, *(f"{folder}/{header}" for folder in includes))

    packages = _packages(tuple(sys.path))

    def wheel(library: str) -> str:
        """PyTorch loads the library of its wheel, not the system's."""
        versions = (version for name, version in packages.items() if re.fullmatch(rf"nvidia-{library}(-cu\d+)?", name))
        return ".".join(next(versions, "").split(".")[:3])

    found = {
        "NVIDIA driver": _search(r"Module.*?\s(\d+\.[\d.]+)\s", os.path.join(ROOT, "proc/driver/nvidia/version")),
        "CUDA": wheel("cuda-runtime")
        or _search(r'"cuda"\s*:\s*\{[^}]*"version"\s*:\s*"([\d.]+)', f"{home}/version.json")
        or next((path.partition(".so.")[2] for path in glob.glob(f"{home}/lib64/libcudart.so.*.*")), ""),
        "cuDNN": wheel("cudnn") or defined("cudnn_version*.h", "CUDNN_MAJOR", "CUDNN_MINOR", "CUDNN_PATCHLEVEL"),
        "NCCL": wheel("nccl") or defined("nccl.h", "NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"),
    }
    return {name: value for name, value in found.items() if value}
