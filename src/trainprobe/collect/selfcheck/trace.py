"""What the modules and operators of one forward pass returned, as sketches."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable
from typing import Any

from trainprobe.collect.callsite import NOWHERE, Site
from trainprobe.collect.hooks import Run
from trainprobe.collect.selfcheck.batch import mapped
from trainprobe.collect.selfcheck.framework import Framework, Tensor
from trainprobe.collect.selfcheck.layout import Layout, Sketch, sketch
from trainprobe.numerics.dtypes import facts
from trainprobe.store.run.schema import Role

_CHOICE = re.compile(r"(?i).*\.(topk|top_k|argmax|argmin|max|min|sort|argsort)(_?ext|_dim|withvalue)?")
_OUTPUTS = 4  # of one module; later ones are caches and statistics
# Wide types get many units in the last place, since kernels for other shapes also reorder long sums.
_LEAST_JITTER = 2.0**-20
ModuleKey = tuple[str, int]  # a path, and how often that module was called before


@dataclasses.dataclass(eq=False)
class Traced:
    """One tensor that a call returned."""

    key: Hashable  # the same in another pass
    module: str
    op: str
    site: Site
    dtype: str
    sketch: Sketch | None
    inputs: list[int]  # the places in the trace of what it was made from
    modules_done: int
    owner: Any = None  # the module, if it is a module's output
    first_operator: int = 0  # of that module's call, in `Trace.operators`
    last_operator: int = 0
    scores: Sketch | None = None  # if it is a choice, such as that of experts: what that was made from


@dataclasses.dataclass
class Trace:
    calls: list[Traced] = dataclasses.field(default_factory=list)
    operators: list[tuple[str, str, Site]] = dataclasses.field(default_factory=list)  # each with its module
    returned: list[Traced] = dataclasses.field(default_factory=list)
    has_drawn: bool = False

    def by_key(self) -> dict[Hashable, Traced]:
        return {call.key: call for call in self.calls}


class Tracer:
    """Args:
    jitters: Each layer's output is changed by as much as rounding changes it.
    window: While that many module calls are done, operators are sketched too.
    """

    def __init__(
        self, framework: Framework, model: Any, layout: Layout, *, jitters: bool = False, window: range = range(0)
    ) -> None:
        self._framework, self._layout, self._jitters, self._window = framework, layout, jitters, window
        self._paths = {key: path for key, (_, path) in framework.tree.walk(model).items()}
        self._stack: list[str] = []
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._makers: dict[int, int] = {}  # by a tensor's identity
        self._modules_done = 0
        self._is_own = False
        self.trace = Trace()

    def _next(self, *name: Hashable) -> tuple[Hashable, ...]:
        self._counts[name] += 1
        return *name, self._counts[name] - 1

    def _makers_of(self, tensors: list[Tensor]) -> list[int]:
        return [self._makers[key] for key in map(self._framework.identity, tensors) if key in self._makers]

    def _add(self, key: Hashable, op: str, site: Site, tensor: Tensor, inputs: list[int]) -> Traced:
        found, dtype = sketch(self._framework, tensor, self._layout), self._framework.dtype(tensor)
        module = self._stack[-1] if self._stack else ""
        self.trace.calls.append(traced := Traced(key, module, op, site, dtype, found, inputs, self._modules_done))
        return traced

    def module_called(self, module: Any, given: Any, run: Run) -> Any:
        path = self._paths.get(id(module))
        if path is None or self._is_own or (self._stack and self._stack[-1] == path):  # a wrapper shares its path
            return run()
        key, first, site = self._next(path), len(self.trace.operators), self._framework.sites.current()
        self._stack.append(path)
        try:
            result = run()
            self._is_own = True
            if self._jitters and not self._framework.tree.children(module):
                result = mapped(result, self._jittered)
            outputs = [tensor for tensor in self._framework.tensors(result) if self._framework.is_real(tensor)]
            for place, tensor in enumerate(outputs if len(self._stack) == 1 else outputs[:_OUTPUTS]):
                traced = self._add((key, place), type(module).__name__, site, tensor, self._makers_of([tensor]))
                traced.owner, traced.first_operator, traced.last_operator = module, first, len(self.trace.operators)
                if len(self._stack) == 1:
                    self.trace.returned.append(traced)
            return result
        finally:
            self._is_own = False
            self._stack.pop()
            self._modules_done += 1

    def _jittered(self, name: str, value: Any) -> Any:
        framework = self._framework
        if not framework.is_tensor(value) or not framework.is_real(value):
            return value
        dtype = framework.dtype(value)
        if "float8" in dtype or framework.array(value) is None:
            return value
        size = max(facts(dtype).spacing / 2, _LEAST_JITTER)
        return framework.copy(value * (1 + size * framework.noise(value, self._modules_done)), dtype)

    def operator_called(self, name: str, given: Any, run: Run) -> Any:
        if self._is_own:
            return run()
        framework, module, done = self._framework, self._stack[-1] if self._stack else "", self._modules_done
        is_traced, is_choice = done in self._window, bool(_CHOICE.fullmatch(name))
        site = framework.sites.current() if is_traced or is_choice or self._window else NOWHERE
        self.trace.operators.append((module, name, site))
        if not (is_traced or is_choice):
            return run()
        inputs = framework.tensors(given)
        makers, result = self._makers_of(inputs), run()
        if self._modules_done != done:  # a checkpoint, whose calls have been seen
            return result
        self._is_own = True
        try:
            key = self._next(module, name, site)
            for place, tensor in enumerate(inputs[:1] if result is None else framework.tensors(result)):
                chooses = is_choice and not framework.is_real(tensor) and framework.is_real(inputs[0])
                if is_traced or chooses:
                    self._makers[framework.identity(tensor)] = len(self.trace.calls)
                    traced = self._add((key, place), name, site, tensor, makers)
                    traced.scores = sketch(framework, inputs[0], self._layout) if chooses else None
        finally:
            self._is_own = False
        return result


def has_parameters(framework: Framework, module: Any) -> bool:
    return any(role is Role.PARAMETER for role, *_ in framework.tree.named_weights(module))
