"""Prints, as JSON, the device that PyTorch finds and the versions of its software."""

import json
import os
import platform
import sys

import torch

import trainprobe
from trainprobe import devices
from trainprobe.collect.config.environment import describe_environment
from trainprobe.common.redaction import Redactor

PACKAGES = ("torch-npu", "triton", "triton-ascend", "transformers", "numpy")


def find(names):
    for kind in map(devices.by_type, names):
        kind.import_plugin()
        if (module := kind.torch_module()) is not None and module.is_available():
            return kind
    sys.exit(f"PyTorch {torch.__version__} finds no {' or '.join(names)} device.")


if __name__ == "__main__":
    kind, environment = find(sys.argv[1:] or ["npu", "cuda"]), describe_environment({**os.environ}, Redactor())
    module = kind.torch_module()
    memory = module.get_device_properties(0).total_memory
    facts = {
        "Device": f"{module.get_device_name(0)}, {memory / 2**30:.0f} GiB",
        "Host": f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores",
        "trainprobe": trainprobe.__version__,
        "PyTorch": torch.__version__,
        **environment.stack,
        **{name: environment.packages[name] for name in PACKAGES if name in environment.packages},
    }
    print(json.dumps({"device": kind.type, "memory": memory, "facts": facts}))
