"""What the recorder knows about each function, method and primitive of MindSpore's API."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from trainprobe.collect.backends.mindspore.values import ARGUMENTS, replay_of
from trainprobe.collect.record.arguments import Named
from trainprobe.common.workspaces import RESULTS

_ESCAPES = {"item", "tolist", "numpy", "asnumpy", "__array__", "__float__", "__int__", "__bool__", "__index__"}
_IN_PLACE = re.compile(
    r".*[^_]_|__(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))__|assign_value|Inplace.*"
)
RANDOM = re.compile(
    "dropout|rand|bernoulli|normal(_|_ext)?$|normal(tensor|float)|uniform|multinomial|poisson|exponential|gumbel|rrelu"
    "|shuffle|standardlaplace",
    re.IGNORECASE,
)
_COLLECTIVE = re.compile(
    r"(?:Dist|Inner)Comm(?!Barrier|Batch)(\w+)|Collective(Gather|Scatter)"
    r"|(AllReduce|AllGather|ReduceScatter|Broadcast|AlltoAll|Reduce|Send|Receive)V?"
)
# Tensors go by PyTorch's names, which the rules for errors know, and by which calls pair across frameworks.
_TENSOR_NAMES = {
    "self": "input", "tensor": "input", "x": "input", "input_x": "input", "logits": "input", "y": "other",
    "input_y": "other", "labels": "target", "gamma": "weight", "beta": "bias",
}  # fmt: skip
_BATCH_NORM = ("input", "weight", "bias", "running_mean", "running_var")
# Where there is no signature to read, or one with other names.
_PARAMETERS = {
    **dict.fromkeys("add sub mul div truediv matmul mm maximum minimum".split(), ("input", "other")),
    **dict.fromkeys("radd rsub rmul rtruediv iadd isub imul itruediv".split(), ("input", "other")),
    **dict.fromkeys(("sum", "mean", "max", "min"), ("input", "dim", "keepdim")),
    "pow": ("input", "exponent"),
    "getitem": ("input", "idx"),
    "setitem": ("input", "idx", "value"),
    "masked_fill": ("input", "mask", "value"),
    "clamp": ("input", "min", "max"),
    "where": ("condition", "input", "other"),
    "BatchNorm": _BATCH_NORM,
    "BatchNormExt": (*_BATCH_NORM, "training", "momentum", "epsilon"),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Operator:
    name: str
    parameters: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    settings: tuple[str, ...] | None = None  # of a primitive: the attributes that its constructor sets
    writes: tuple[int, ...] = ()  # the places of the arguments that it changes
    escapes: bool = False  # hands the tensor's values to Python
    allocates: bool = False  # returns uninitialised memory
    is_random: bool = False
    rectifies: bool = False  # its derivative jumps where its result changes sign
    only_converts: bool = False  # its arguments say no more than its result's dtype does
    collective: str = ""
    results: int | None = None  # how many of its outputs are results, where the others are its kernel's workspace

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
        """A call's tensors, and its other arguments by name."""
        if self.settings is not None:
            kwargs = {**{name: getattr(args[0], name, None) for name in self.settings}, **kwargs}
            args = args[1:]
        tensors, values = ARGUMENTS.split(self.parameters, self.defaults, args, kwargs)
        return [(_TENSOR_NAMES.get(name, name), t) for name, t in tensors], {} if self.only_converts else values

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Named) -> dict[str, Any] | None:
        """For a pre-check. What a primitive was constructed with joins the keyword arguments."""
        if self.escapes or self.allocates:
            return None
        if self.settings is not None:
            given = args[0].init_attrs
            args, kwargs = args[1:], {name: given[name] for name in self.settings if name in given} | kwargs
        elif self.name.endswith(".bprop"):  # the cell's weights follow its arguments
            args = (*args, *(tensor for _, tensor in tensors[len(ARGUMENTS.tensors_in([*args, *kwargs.values()])) :]))
        return replay_of(args, kwargs, tensors)

    def written(self, args: tuple[Any, ...]) -> list[Any]:
        first = int(self.settings is not None)
        if len(self.writes) > 1 and not getattr(args[0], "is_training", True):
            return []
        return [args[first + place] for place in self.writes if first + place < len(args)]


def _by_name(name: str, short: str) -> Operator:
    return Operator(
        name,
        writes=(0,) if _IN_PLACE.fullmatch(short) else (),
        escapes=short in _ESCAPES,
        allocates=bool(re.fullmatch(r"(new_?)?empty(_?like)?", short, re.IGNORECASE)),
        is_random=bool(RANDOM.search(short)),
        rectifies=short.lower().rstrip("_") in ("relu", "leaky_relu"),
        only_converts=short in ("to", "astype", "cast", "Cast", "move_to"),
    )


def _signature(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _defaults(parameters: list[inspect.Parameter]) -> tuple[tuple[str, Any], ...]:
    return tuple((p.name, p.default) for p in parameters if isinstance(p.default, str | float))


@functools.lru_cache(maxsize=8192)
def describe_function(name: str, function: Callable[..., Any]) -> Operator:
    short = name.rpartition(".")[2]
    signature = _signature(function) if inspect.isfunction(function) else []
    known = _PARAMETERS.get(short.strip("_"), ())
    if short == "where" and ".Tensor." in name:
        known = ("input", "condition", "other")
    named = tuple(p.name for p in signature) if not short.startswith("__") else ()
    return dataclasses.replace(
        _by_name(name, short), parameters=named or known or ("input",), defaults=_defaults(signature)
    )


_primitives: dict[type, Operator] = {}


def describe_primitive(primitive: Any) -> Operator:
    cls = type(primitive)
    if cls not in _primitives:
        _primitives[cls] = _describe_primitive(cls, primitive.attrs)
    return _primitives[cls]


def _describe_primitive(cls: Any, attributes: dict[str, Any]) -> Operator:
    short = cls.__name__
    home = "mindspore.ops" if cls.__module__.startswith("mindspore.") else cls.__module__
    operator, signature = _by_name(f"{home}.{short}", short), _signature(cls.__call__)[1:]
    names = _PARAMETERS.get(short) or tuple(p.name for p in signature) or tuple(attributes.get("input_names", ()))
    writes = (3, 4) if short in ("BatchNorm", "BatchNormExt") else operator.writes
    if not writes and attributes.get("side_effect_mem") and not operator.is_random:
        writes = (0,)
    match = _COLLECTIVE.fullmatch(short)
    return dataclasses.replace(
        operator,
        parameters=names or ("input", "other"),
        defaults=_defaults(signature),
        settings=tuple(p.name for p in _signature(cls.__init__)[1:] if not p.name.lower().startswith("seed")),
        writes=writes,
        results=None if writes else RESULTS.get(short),  # what it writes is listed after all of its outputs
        collective=match[match.lastindex or 0] if match else "",
    )


def draws(operator: Operator, values: dict[str, Any]) -> bool:
    """Dropout that is turned off draws nothing."""
    is_off = values.get("training") is False or values.get("p") == 0 or values.get("keep_prob") == 1
    return operator.is_random and not is_off
