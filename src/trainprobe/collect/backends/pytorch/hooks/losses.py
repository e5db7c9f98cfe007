"""The hook on `backward()` that lasts for the whole job. It reads each loss, and never waits for the device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import Variable

from trainprobe.collect.backends.pytorch.fingerprints import to_numpy, undisturbed
from trainprobe.collect.backends.pytorch.hooks.engine import Engine
from trainprobe.collect.backends.pytorch.record.api_calls import can_observe
from trainprobe.collect.backends.pytorch.record.tensor_registry import local, readable
from trainprobe.collect.patches import Patches
from trainprobe.collect.record.losses import Arriving

if TYPE_CHECKING:
    from trainprobe.collect.backends.pytorch.session import Session

_LEAST_FIRST_SCALE = 128
_SLOTS = 4096
_NOT_YET = 0x7FA5A5A5  # a signalling NaN, which no arithmetic returns


class _Mailbox:
    """Host memory that a device copies losses into. A slot shows by itself when its copy has arrived."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._values = torch.empty(_SLOTS, dtype=torch.float32, device="cpu")
            with contextlib.suppress(RuntimeError):  # a copy to memory that is not pinned may wait
                self._values = self._values.pin_memory()
        self._numbers = to_numpy(self._values)
        self._bits = self._numbers.view("int32")
        self._bits[:] = _NOT_YET
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used == _SLOTS

    def send(self, loss: torch.Tensor) -> Arriving:
        slot, self._used = self._used, self._used + 1
        self._values[slot].copy_(loss, non_blocking=True)

        def arrived(wait: bool) -> float | None:
            if self._bits[slot] != _NOT_YET:
                return float(self._numbers[slot])
            with torch._C.DisableTorchFunction(), undisturbed():
                return loss.item() if wait else None

        return arrived


class LossWatch:
    def __init__(self, session: Session, patches: Patches) -> None:
        self.scale: torch.Tensor | None = None  # GradScaler's, from `scale()` to the end of the step
        self._session = session
        self._scales_itself: bool | None = None
        self._mailbox: _Mailbox | None = None
        # A job may compile its whole step; the hook must still run as Python.
        backward = torch._disable_dynamo(lambda *args, **kwargs: self._backward(*args, **kwargs))
        patches.wrap(Variable, "_execution_engine", lambda real: Engine(real, backward))

    def _backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        # grad() trains nothing, and a pass inside a pass is a recomputation.
        if session.is_finished or not kwargs.get("accumulate_grad") or torch._C._current_graph_task_id() >= 0:
            return run(roots, *args, **kwargs)
        session.safely(session.backward_starting)
        if session.keeps_losses and not session.interceptors.mode.in_optimizer:  # nor are a line search's losses kept
            session.safely(self._read, roots)
        result = run(roots, *args, **kwargs)
        session.safely(session.backward_ended)
        return result

    def _read(self, roots: Any) -> None:
        with torch._C.DisableTorchFunction(), undisturbed():
            for root in roots if can_observe() else ():
                if not isinstance(root, torch.Tensor) or root.numel() != 1 or not root.is_floating_point():
                    continue
                if not readable(loss := local(root)) or not loss.numel():
                    continue
                scale = self._own_scale(root) if self.scale is None else self.scale
                if loss.is_cpu and (scale is None or scale.is_cpu):
                    self._session.note_loss(loss.item() / (1.0 if scale is None else scale.item() or 1.0))
                    continue
                loss = loss.detach().reshape(()).float()
                if self._mailbox is None or self._mailbox.is_full:
                    self._mailbox = _Mailbox()
                if scale is not None:
                    loss = loss / scale.detach().reshape(())
                self._session.note_loss(self._mailbox.send(loss))

    def _own_scale(self, root: torch.Tensor) -> torch.Tensor | None:
        """Megatron and DeepSpeed multiply the loss by a power of two, which starts large and then changes."""
        if self._scales_itself is False:
            return None
        node, factor = root.grad_fn, None
        if node is not None and node.name() == "MulBackward0":
            is_constant = [earlier is None for earlier, _ in node.next_functions]
            name = "_saved_self" if is_constant[0] else "_saved_other"
            # To read what a checkpoint has dropped would run the checkpoint again.
            if any(is_constant) and getattr(getattr(node, f"_raw{name}"), "unpack_hook", None) is None:
                with contextlib.suppress(RuntimeError):  # backward() is about to say what is wrong with it
                    factor = getattr(node, name)
        if factor is not None and (factor.numel() != 1 or not readable(factor)):
            factor = None
        if self._scales_itself is None:
            first = 0.0 if factor is None else float(factor)  # this waits, once
            self._scales_itself = first >= _LEAST_FIRST_SCALE and math.frexp(first)[0] == 0.5
        return factor if self._scales_itself else None
