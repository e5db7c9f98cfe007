"""Environment variables, installed packages, and the versions of the device's software. No program is run."""

from __future__ import annotations

import functools
import platform
import re
import sys
from collections.abc import Mapping

from trainprobe import devices
from trainprobe.common.redaction import Redactor
from trainprobe.devices.device import Installation
from trainprobe.store.config import Config, package_name

ROOT = "/"


def describe_environment(variables: Mapping[str, str], redactor: Redactor) -> Config:
    installation = Installation(ROOT, variables, packages := _packages(tuple(sys.path)))
    versions = (item for device in devices.ACCELERATORS for item in device.versions(installation).items())
    return Config(
        variables={name: redactor.variable(name, value) for name, value in sorted(variables.items())},
        packages=dict(packages),
        stack={"Python": platform.python_version(), **{name: version for name, version in versions if version}},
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
