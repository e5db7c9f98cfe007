"""The calls of PyTorch's API that draw or choose. Each runs as it is, and a follower then changes its result."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from trainprobe.collect.backends.pytorch.arguments import tensors_in
from trainprobe.collect.backends.pytorch.fingerprints.arrays import to_numpy
from trainprobe.collect.backends.pytorch.follow import attention
from trainprobe.collect.backends.pytorch.follow.tensors import Tensors, to_device
from trainprobe.collect.backends.pytorch.internals import DispatchMode, undisturbed, without_function_modes
from trainprobe.collect.backends.pytorch.operators import Operator, parameters_of_call
from trainprobe.collect.backends.pytorch.randomness import generator_state, rng_state, set_rng_state
from trainprobe.collect.backends.pytorch.record.recorder import Recorder
from trainprobe.collect.backends.pytorch.record.tensor_registry import PLAIN_TENSORS
from trainprobe.collect.follow.party import Choice, Party, Values
from trainprobe.collect.hooks import Call, Run

_DROPOUT = re.compile(r"(feature_)?dropout(_|[123]d)?")
_DRAW = re.compile(
    r"(rand(n|int|perm|om)?(_like)?|bernoulli|(log_|trunc_|kaiming_|xavier_)?(normal|uniform)|multinomial|poisson"
    r"|exponential|cauchy|geometric|binomial|_standard_gamma|_sample_dirichlet)_?"
)
_DRAWS_INSIDE = re.compile(r"gumbel_softmax|(feature_)?alpha_dropout_?")  # by plain operators, on every device
_WITHOUT_DRAWS = {"dropout_p": 0.0, "p_dropout": 0.0, "dropout": 0.0, "keep_prob": 1.0}  # by a kernel's parameter
_AXIS_PLACES = {"topk": 2, "kthvalue": 2, **dict.fromkeys("sort argsort argmax argmin max min median".split(), 1)}
_COMPARISON = re.compile(r"(__)?[gl][te](__)?|(greater|less)(_equal)?")


class Operators:
    def __init__(self, recorder: Recorder, party: Party, tensors: Tensors) -> None:
        self._recorder, self._party, self._tensors = recorder, party, tensors
        self._call_graph = recorder.call_graph
        self._off: set[int] = set()  # the inputs of the dropouts that were left out
        self.has_shared_draw = False  # in the last call

    def run(self, operator: Operator, call: Call, run: Run) -> Any:
        self.has_shared_draw = False
        handler = _handler_of(operator)
        return run() if handler is None else handler(self, operator, call, run)

    def _state(self, call: Call) -> int:
        if (generator := call.kwargs.get("generator")) is not None:
            with undisturbed():
                return zlib.crc32(to_numpy(generator.get_state()).data)
        device = call.kwargs.get("device") or next((t.device for _, t in tensors_in(call.args)), None)
        return generator_state(torch.device(device) if device is not None else self._call_graph.device)

    def _share(self, own: torch.Tensor, state: Hashable) -> Values | None:
        if self._call_graph.backward_depth:
            return self._party.draw_again((state, own.numel()))
        if (values := self._tensors.read(own)) is None:
            return None
        site = self._call_graph.sites.current()
        taken = self._party.draw(values, self._tensors.dtype(own), site, (state, own.numel()))
        self.has_shared_draw = taken is not None
        return taken

    def _take(self, result: Any, state: Hashable) -> None:
        if isinstance(result, torch.Tensor) and (taken := self._share(result, state)) is not None:
            self._tensors.write(result, taken)

    def _draw(self, operator: Operator, call: Call, run: Run) -> Any:
        state, result = self._recorder.guarded(self._state, call), run()
        self._recorder.guarded(self._take, result, state)
        return result

    def _draws_inside(self, operator: Operator, call: Call, run: Run) -> Any:
        state = self._recorder.guarded(self._state, call)
        with _InnerDraws(lambda result: self._recorder.guarded(self._take, result, state)):
            return run()

    def _dropout(self, operator: Operator, call: Call, run: Run) -> Any:
        """The device's own kernel computes each element that both masks keep, forward and backward."""
        given = dict(zip(("input", "p", "training", "inplace"), call.args, strict=False)) | call.kwargs
        tensor: Any = given.get("input")
        rate = given.get("p", 0.5)
        is_on = given.get("training", given.get("train", True)) and isinstance(rate, float) and 0 < rate < 1
        if type(tensor) not in PLAIN_TENSORS or not (is_on and self._recorder.guarded(self._tensors.shape, tensor)):
            return run()
        if self._recorder.guarded(self._is_left_out, tensor):
            return tensor
        function = functools.partial(_call_on, call)
        if (before := self._recorder.guarded(self._before_dropout, call, tensor)) is None:
            return run()
        if not self._party.changes_values:
            result = run()
            self._recorder.guarded(self._masks, function, result, *before)
            return result
        is_in_place = operator.in_place or bool(given.get("inplace"))
        with without_function_modes():
            source = tensor.clone() if is_in_place else tensor.view_as(tensor)  # so that one gradient leaves the call
            given_tensor = source.clone() if is_in_place else source
        result = function(given_tensor)
        if (masks := self._recorder.guarded(self._masks, function, result, *before)) is not None:
            with without_function_modes():
                result = torch.where(masks[0], result, source * (1 / (1 - rate))) * masks[1]
        return tensor.copy_(result) if is_in_place else result

    def _is_left_out(self, tensor: torch.Tensor) -> bool:
        number = self._tensors.number(tensor)
        if not (self._call_graph.backward_depth or self._party.wants_dropout(tuple(tensor.shape))):
            self._off.add(number)
            return True
        return bool(self._call_graph.backward_depth) and number in self._off

    def _before_dropout(self, call: Call, tensor: torch.Tensor) -> tuple[int, torch.Tensor, torch.Tensor]:
        with undisturbed():
            return self._state(call), rng_state(tensor.device), tensor.detach() == 0

    def _masks(
        self, function: Callable[..., Any], result: torch.Tensor, state: int, rng: torch.Tensor, zeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Its own and the leader's. Where the input is zero the result does not tell, so the draw is made again."""
        with undisturbed():
            own, has_zeros = result.detach() != 0, bool(zeros.any())
        if has_zeros:
            after = rng_state(result.device)
            set_rng_state(rng, result.device)
            try:
                own = own | (zeros & (function(torch.ones_like(result)) != 0))
            finally:
                set_rng_state(after, result.device)
        if (taken := self._share(own, state)) is None:
            return None
        with undisturbed():
            return own, to_device(taken.reshape(tuple(own.shape)), own)

    def _kernel(self, operator: Operator, call: Call, run: Run) -> Any:
        names = parameters_of_call(operator, call.args, call.kwargs)
        given = dict(zip(names, call.args, strict=False)) | call.kwargs
        off = {n: value for n, value in _WITHOUT_DRAWS.items() if isinstance(given.get(n), float) and given[n] != value}
        off |= {"training": False} if "rrelu" in operator.name else {}
        if not (off and given.get("training", given.get("train", "rrelu" not in operator.name))):
            return run()
        is_attention = operator.name.endswith("functional.scaled_dot_product_attention")
        kept = self._recorder.guarded(self._attention_mask, given) if is_attention else None
        if kept is not None:
            with without_function_modes():  # so that one gradient leaves the call for each
                given |= {name: given[name].view_as(given[name]) for name in ("query", "key", "value")}
            result = call.function(**given | off)
            with without_function_modes(), torch.autocast(result.device.type, enabled=False):
                return (result + attention.dropout_term(given, kept)).to(result.dtype)
        if not self._call_graph.backward_depth:
            self._recorder.guarded(self._party.turn_off, operator.name)
        args = [off.get(name, value) for name, value in zip(names, call.args, strict=False)]
        kwargs = {name: off.get(name, value) for name, value in call.kwargs.items()}
        return call.function(*args, *call.args[len(args) :], **kwargs)

    def _attention_mask(self, given: dict[str, Any]) -> torch.Tensor | None:
        state = "attention", int(self._tensors.number(given["query"]))
        if self._call_graph.backward_depth:
            kept = self._party.draw_again(state)
        else:
            kept = self._party.mask_for_kernel(attention.mask_size(given), state)
        with undisturbed():
            return None if kept is None else to_device(kept, given["query"].new_empty(0, dtype=torch.bool))

    def _choose(self, operator: Operator, call: Call, run: Run) -> Any:
        result = run()
        self._recorder.guarded(self._chosen, _short_name(operator), call, result)
        return result

    def _chosen(self, name: str, call: Call, result: Any) -> None:
        scores = call.args[0] if call.args else call.kwargs.get("input")
        if not (isinstance(scores, torch.Tensor) and scores.dim() and self._call_graph.is_computed(scores)):
            return
        if name in _AXIS_PLACES:
            place, default = _AXIS_PLACES[name], None if name.startswith("argm") else -1
            axis = (
                call.args[place] if len(call.args) > place else call.kwargs.get("dim", call.kwargs.get("axis", default))
            )
            values, indices = result if isinstance(result, tuple) else (None, result)
            is_ordered = bool(call.args[4] if len(call.args) > 4 else call.kwargs.get("sorted", True))
            choice = Choice(indices, scores, axis, values, is_ordered)
            is_choice = (name.startswith("arg") or values is not None) and isinstance(axis, int | None)
        else:
            choice = Choice(result, scores, other=call.args[1] if len(call.args) > 1 else call.kwargs.get("other"))
            is_choice = scores.is_floating_point() and isinstance(result, torch.Tensor)
        if is_choice and self._call_graph.backward_depth:
            self._party.choose_again(choice)
        elif is_choice:
            self._party.choice(choice, self._call_graph.sites.current())


def _short_name(operator: Operator) -> str:
    return operator.name.rpartition(".")[2]


@functools.lru_cache(maxsize=8192)
def _handler_of(operator: Operator) -> Callable[[Operators, Operator, Call, Run], Any] | None:
    name = "" if operator.is_foreign else _short_name(operator)
    if _DROPOUT.fullmatch(name):
        return Operators._dropout
    if _DRAW.fullmatch(name):
        return Operators._draw
    if _DRAWS_INSIDE.fullmatch(name):
        return Operators._draws_inside
    if name in _AXIS_PLACES or _COMPARISON.fullmatch(name):
        return Operators._choose
    return Operators._kernel if operator.maybe_random else None


def is_draw(operator: Operator) -> bool:
    return _handler_of(operator) is Operators._draw


def _call_on(call: Call, tensor: torch.Tensor) -> Any:
    if call.args:
        return call.function(tensor, *call.args[1:], **call.kwargs)
    return call.function(**call.kwargs | {"input": tensor})


class _InnerDraws(DispatchMode):
    def __init__(self, take: Callable[[Any], object]) -> None:
        super().__init__()
        self._take = take

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _DRAW.fullmatch(func.overloadpacket.__name__):
            self._take(result)
        return result
