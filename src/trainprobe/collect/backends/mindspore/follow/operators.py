"""The calls of MindSpore's API that draw or choose. Each runs as it is, and a follower then changes its result."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from mindspore import Tensor, ops

from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.follow.tensors import Tensors, to_tensor
from trainprobe.collect.backends.mindspore.hooks.surface import OperatorCall
from trainprobe.collect.backends.mindspore.operators import draws
from trainprobe.collect.backends.mindspore.record.recorder import Recorder
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.follow.party import Choice, Party
from trainprobe.collect.hooks import Run
from trainprobe.numerics.dtypes import is_float

_DROPOUT = re.compile(r"dropout(_?ext|[123]d)?")
_INDICES = re.compile(r"(topk|sort|argsort|argmax|argmin)(_?ext|withvalue)?|(max|min)(dim)?")
_COMPARISON = re.compile(r"(__)?[gl][te](__)?|(greater|less)(_?equal)?")
_AXIS_NAMES, _AXIS_PLACES = ("dim", "axis"), {"topk": 2}


class Operators:
    def __init__(self, recorder: Recorder, party: Party, tensors: Tensors) -> None:
        self._recorder, self._party, self._tensors = recorder, party, tensors
        self.has_shared_draw = False  # in the last call

    def run(self, call: OperatorCall, run: Run) -> Any:
        self.has_shared_draw, operator = False, call.operator
        name = operator.name.rpartition(".")[2].lower()
        if not (operator.is_random or _INDICES.fullmatch(name) or _COMPARISON.fullmatch(name)):
            return run()
        tensors, values = operator.split(call.args, call.kwargs)
        if _DROPOUT.fullmatch(name):
            rate = 1 - values["keep_prob"] if "keep_prob" in values else values.get("p", 0.5)
            is_on = draws(operator, values) and tensors and isinstance(rate, float) and 0 < rate < 1
            return self._dropout(call, tensors[0][1], rate, run) if is_on else run()
        result = run()
        if not operator.is_random:
            self._recorder.now(self._chosen, name, call, values, result)
        elif isinstance(result, Tensor) and not re.search("dropout|gumbel|rrelu", name):
            self._recorder.now(self._draw, result)
        return result

    def _draw(self, result: Tensor) -> None:
        if (own := self._tensors.read(result)) is not None:
            taken = self._party.draw(own, self._tensors.dtype(result), SITES.current(), None)
            self.has_shared_draw = taken is not None and self._tensors.write(result, taken)

    def _dropout(self, call: OperatorCall, tensor: Tensor, rate: float, run: Run) -> Any:
        """A draw cannot be made again. So where the input is zero, the kernel gets a one, whose result is taken off."""
        if (values := self._recorder.now(self._tensors.read, tensor)) is None:
            return run()
        is_wanted, zeros = self._recorder.now(self._party.wants_dropout, values.shape), values == 0
        if zeros.any():
            ones = to_tensor(zeros, tensor)
            args = [tensor + ones if arg is tensor else arg for arg in call.args]
            result = call.function(*args, **{n: tensor + ones if v is tensor else v for n, v in call.kwargs.items()})
        else:
            result = run()
        output, *others = result if isinstance(result, tuple) else (result,)
        masks = self._recorder.now(self._masks, output) if is_wanted else None
        if zeros.any():
            output = output - ops.stop_gradient(output) * ones
        if masks is not None:
            output = ops.select(Tensor(masks[0]), output, tensor * (1 / (1 - rate))) * to_tensor(masks[1], tensor)
        output = output if is_wanted else tensor
        return (output, *others) if isinstance(result, tuple) else output

    def _masks(self, output: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
        own = np.asarray(self._tensors.read(output) != 0)
        taken = self._party.draw(own, "bool", SITES.current(), None)
        self.has_shared_draw = taken is not None
        return None if taken is None else (own, taken)

    def _chosen(self, name: str, call: OperatorCall, values: dict[str, Any], result: Any) -> None:
        args = call.args[call.operator.settings is not None :]
        scores, results = args[0] if args else None, [tensor for _, tensor in tensors_in(result)]
        if not isinstance(scores, Tensor) or not scores.ndim or self._recorder.call_graph.is_data([("", scores)]):
            return
        if _COMPARISON.fullmatch(name):
            other = args[1] if len(args) > 1 else call.kwargs.get("other")
            if results and is_float(self._tensors.dtype(scores)) and other is not None:
                self._party.choice(Choice(results[0], scores, other=other), SITES.current())
            return
        if len(results) == 1 and not name.startswith("arg"):
            return
        place = _AXIS_PLACES.get(name[:4], 1)
        given = next((values[key] for key in _AXIS_NAMES if key in values), args[place] if len(args) > place else None)
        axis = given if isinstance(given, int) else None if name.startswith("argm") else -1
        results = results[::-1] if name.endswith("withvalue") else results  # these return the indices first
        chosen = results[0] if len(results) > 1 else None
        self._party.choice(Choice(results[-1], scores, axis, chosen, values.get("sorted", True)), SITES.current())
