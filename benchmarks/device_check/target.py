"""The device under test, as a check sees it."""

import contextlib
import functools
import itertools
import pathlib
import sys

import torch

from trainprobe import devices


class NotRun(Exception):
    """The check cannot be made here, for this reason."""


class Target:
    def __init__(self, device, folder):
        self.device, self.kind = device, devices.by_type(device)
        self.kind.import_plugin()
        self.module = self.kind.torch_module()  # `torch.cuda` or its like
        self.is_simulated = "torch_npu.simulation" in sys.modules
        if self.is_simulated:  # with the habits of Ascend that could mislead a collector
            lacking = [("aminmax", torch.bfloat16), ("take", torch.bfloat16)]
            sys.modules["torch_npu.simulation"].configure(no_float64=True, poison=255, unsupported=lacking)
        self._folder, self._numbers = pathlib.Path(folder), itertools.count()
        self._cleanup = contextlib.ExitStack()
        self.reset()

    def reset(self):
        torch.use_deterministic_algorithms(False)
        self.kind.allow_reduced_precision(torch, False)

    def path(self):
        """One that does not exist yet."""
        return self._folder / str(next(self._numbers))

    @functools.cached_property
    def recordings(self):
        from tests.suite.scoring import Recordings

        return Recordings(self.path())

    @functools.cached_property
    def precheck(self):
        from tests.precheck.checking import checking

        return self._cleanup.enter_context(checking(self.path()))

    def unobserved(self, function, *args):
        """Runs a job without trainprobe. If it fails even so, the device lacks something, and the check is not made."""
        try:
            return function(*args)
        except Exception as error:
            if self.is_simulated:  # it has everything, so the check itself is broken
                raise
            reason = str(error).partition("\n")[0]
            raise NotRun(f"the job fails without trainprobe too: {type(error).__name__}: {reason}") from error

    def close(self):
        self._cleanup.close()


def expect(condition, findings):
    """An `assert` that shows findings, and that `python -O` keeps."""
    if not condition:
        lines = findings if isinstance(findings, list) else [findings]
        texts = (f"{line.severity} {line.code}: {line.message}" if hasattr(line, "code") else line for line in lines)
        raise AssertionError("\n".join(map(str, texts)) or "There are no findings.")
