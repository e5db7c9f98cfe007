"""MindSpore's own layers, each recorded as the one operator that it stands for.

Inside, a Dense is two reshapes, a product and a sum. As one call it pairs with PyTorch's, and costs a quarter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from mindspore import Tensor, nn

from trainprobe.collect.backends.mindspore.operators import Operator
from trainprobe.collect.backends.mindspore.randomness import is_dropout_off
from trainprobe.collect.backends.mindspore.values import plain, replay_of
from trainprobe.collect.record.arguments import Named

_AFFINE = {"weight": "weight", "bias": "bias"}
_SCALED = {"weight": "gamma", "bias": "beta"}
_STATISTICS = {"running_mean": "moving_mean", "running_var": "moving_variance"}
_CONVOLUTION = ("stride", "pad_mode", "padding", "dilation", "group")


@dataclasses.dataclass(frozen=True, slots=True)
class Layer(Operator):
    weights: tuple[tuple[str, str], ...] = ()  # each one's name in the call, and its attribute
    more: Callable[[Any], dict[str, Any]] | None = None

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, dict[str, Any]]:
        cell = args[0]
        given = [value for value in (*args[1:], *kwargs.values()) if isinstance(value, Tensor)]
        held = [(name, getattr(cell, attribute, None)) for name, attribute in self.weights]
        tensors = [
            *zip(self.parameters, given, strict=False),
            *(named for named in held if isinstance(named[1], Tensor)),
        ]
        values = {
            name: plain(value) for name in self.settings or () if (value := getattr(cell, name, None)) is not None
        }
        return tensors, values | (self.more(cell) if self.more else {})

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Named) -> dict[str, Any] | None:
        """Its inputs, and by name its weights and settings."""
        if "NHWC" in (vars(args[0]).get("data_format"), vars(args[0]).get("format")):
            return None
        inputs = [tensor for name, tensor in tensors if name in self.parameters]
        return replay_of(inputs, dict(tensors[len(inputs) :]) | self.split(args, kwargs)[1], tensors)


def _batch_norm(cell: Any) -> dict[str, Any]:
    """The cell keeps the complement of the momentum that it was given."""
    forced = cell.use_batch_statistics
    return {"momentum": round(1 - cell.momentum, 12), "training": cell.training if forced is None else forced}


def dropout_rate(cell: Any) -> float:
    return float(round(1 - cell.keep_prob, 12) if cell.p is None else cell.p)


def _dropout(cell: Any) -> dict[str, Any]:
    return {"p": dropout_rate(cell), "training": cell.training}


def _layer(name: str, weights: dict[str, str], *settings: str, **others: Any) -> tuple[type, Layer]:
    parameters = others.pop("parameters", ("input",))
    return getattr(nn, name), Layer(
        f"mindspore.nn.{name}", parameters, settings=settings, weights=tuple(weights.items()), **others
    )


LAYERS: dict[type, Layer] = dict(
    [
        _layer("Dense", _AFFINE),
        _layer("Embedding", {"weight": "embedding_table"}, "padding_idx"),
        _layer("LayerNorm", _SCALED, "epsilon", "begin_norm_axis"),
        _layer("GroupNorm", _SCALED, "eps", "num_groups"),
        *(_layer(f"BatchNorm{n}d", _STATISTICS | _SCALED, "eps", more=_batch_norm) for n in (1, 2)),
        *(_layer(f"Conv{n}d", _AFFINE, *_CONVOLUTION) for n in (1, 2, 3)),
        _layer("Dropout", {}, more=_dropout, is_random=True),
        _layer("GELU", {}, "approximate"),
        _layer("LeakyReLU", {}, "alpha", rectifies=True),
        _layer(
            "CrossEntropyLoss",
            {"weight": "weight"},
            *("reduction", "ignore_index", "label_smoothing"),
            parameters=("input", "target"),
        ),
    ]
)


def describe_layer(cls: type, cell: Any) -> Operator | None:
    """None where the cell does more than its operator, and so is followed inside."""
    if getattr(cell, "activation_flag", False) or (
        cls is nn.Dropout and (not cell.training or cell.p == 0 or is_dropout_off())
    ):
        return None
    return LAYERS[cls]
