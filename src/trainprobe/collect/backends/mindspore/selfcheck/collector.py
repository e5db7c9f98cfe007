"""The self-check of a MindSpore job."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
from mindspore import Tensor, nn

from trainprobe.collect.backends.mindspore import internals, randomness
from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.hooks.passes import PassSession
from trainprobe.collect.backends.mindspore.names import Names
from trainprobe.collect.backends.mindspore.selfcheck.framework import MindSpore
from trainprobe.collect.backends.mindspore.selfcheck.recomputation import Recomputation
from trainprobe.collect.events import BackwardCall, ModuleCall
from trainprobe.collect.hooks import Call, Run, Subscriptions
from trainprobe.collect.patches import Patches
from trainprobe.collect.selfcheck.collector import NO_MODEL, BaseSelfcheck
from trainprobe.collect.selfcheck.derivatives import CustomFunction
from trainprobe.collect.selfcheck.framework import Framework, Refused
from trainprobe.collect.selfcheck.watching import Model
from trainprobe.collect.settings import Settings
from trainprobe.store.run.selfcheck import Check, Outcome, Status


class Function(CustomFunction):
    """A call of a cell that has a `bprop`, or of a custom function."""

    def __init__(self, framework: Framework, name: str, call: Call, module: str) -> None:
        owner, *args = call.args
        self._call: Callable[..., Any] = functools.partial(
            owner if isinstance(owner, nn.Cell) else owner.apply, **call.kwargs
        )
        self._framework, self._args = (
            framework,
            [framework.copy(arg) if isinstance(arg, Tensor) else arg for arg in args],
        )
        self._places = [place for place, arg in enumerate(args) if isinstance(arg, Tensor) and framework.is_real(arg)]
        wanted = [number for number, place in enumerate(self._places) if _wants_gradient(args[place])]
        inputs = [self._args[place] for place in self._places]
        super().__init__(name, module, SITES.current(), inputs, wanted, list(map(str, self._places)))

    def _first_result(self, *inputs: Tensor) -> Tensor:
        given = dict(enumerate(self._args)) | dict(zip(self._places, inputs, strict=True))
        return self._framework.tensors(self._call(*given.values()))[0]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        try:
            return [self._framework.copy(self._first_result(*map(self._framework.copy, inputs)))]
        except Exception as error:
            raise Refused(type(error).__name__) from error

    def backward(self, inputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        try:
            gradient = mindspore.grad(
                lambda *own: (self._first_result(*own) * seeds[0]).sum(), tuple(range(len(inputs)))
            )
            return list(
                map(self._framework.copy, self._framework.tensors(gradient(*map(self._framework.copy, inputs))))
            )
        except Exception as error:
            raise Refused(type(error).__name__) from error


def _wants_gradient(tensor: Tensor) -> bool:
    return bool(getattr(tensor, "requires_grad", False)) or internals.node_of(tensor) is not None


class Selfcheck(BaseSelfcheck):
    _no_model = f"{NO_MODEL}; run a graph in PyNative mode"

    def __init__(self, settings: Settings, job: PassSession) -> None:
        self.framework, self._gate = MindSpore(job.gate), job.gate
        super().__init__(settings, job)
        self._names = Names()
        self._recomputation = Recomputation(self.framework, self._guarded, self._path, self._caller)

    def subscribe(self, subscriptions: Subscriptions) -> None:
        for hook in (internals.CUSTOM_BPROP, internals.FUNCTION):
            subscriptions.around(hook, self._gate.guarded(self._function_called))
        self._recomputation.subscribe(subscriptions)

    def around_backward(self, call: BackwardCall, run: Run) -> Any:
        with self._recomputation.backward_pass():
            return super().around_backward(call, run)

    def _function_called(self, call: Call, run: Run) -> Any:
        owner = call.args[0] if isinstance(call.args[0], type) else type(call.args[0])
        if self._watch.is_training and not owner.__module__.startswith("mindspore."):
            with self.framework.unseen():
                form = tuple((arg.shape[-1:], arg.dtype) for arg in self.framework.tensors(call.args[1:]))
                self._keep_function(
                    owner.__name__, form, functools.partial(Function, self.framework, owner.__name__, call)
                )
        return run()

    def _path(self, module: Any) -> str:
        return self._names.path(module, search=True) or ""

    def _model_of(self, call: ModuleCall) -> Any:
        return call.module if call.is_pass else None

    def _builds_graph(self) -> bool:
        return internals.is_differentiating()

    def _operator_name(self, call: Call) -> str:
        return call.name

    def _prepare_reruns(self) -> None:
        """Each of MindSpore's kernels keeps a generator of its own, which cannot be set back."""
        randomness.disable_dropout(patches := Patches())
        patches.set(self._gate, "muted", 0)  # the step has ended inside a call of ours
        self._undone.callback(patches.undo)

    def _outcomes(self) -> Iterator[Outcome]:
        yield self._recomputation.outcome
        yield from super()._outcomes()

    def _own_checks(self, models: list[Model]) -> Iterator[Outcome]:
        """An optimizer's state is parameters, which a checkpoint holds like the model's."""
        yield Outcome(Check.LOADING, Status.SKIPPED, "MindSpore's datasets are not checked")
