"""An optimizer's settings and state, under the names that PyTorch's optimizers have for them."""

from __future__ import annotations

from typing import Any

from mindspore import Parameter, ParameterTuple, Tensor, nn

from trainprobe.collect.backends.mindspore.internals import OPTIMIZED
from trainprobe.collect.backends.mindspore.values import number_of

_SETTINGS = {
    "eps": "eps", "epsilon": "eps", "momentum": "momentum", "dampening": "dampening", "nesterov": "nesterov",
    "use_nesterov": "nesterov", "use_amsgrad": "amsgrad", "centered": "centered", "decay": "alpha", "rho": "rho",
}  # fmt: skip
_STATES = {
    "moment1": "exp_avg", "moments1": "exp_avg", "moment2": "exp_avg_sq", "moments2": "exp_avg_sq",
    "accum": "momentum_buffer", "moments": "momentum_buffer", "ms": "square_avg",
}  # fmt: skip


def weights_of(optimizer: Any) -> list[Parameter]:
    """In the order of the gradients that it takes."""
    if isinstance(optimizer, nn.Optimizer):
        return list(getattr(optimizer, OPTIMIZED, ()))
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def parameters_of(optimizer: Any) -> set[int]:
    return set(map(id, weights_of(optimizer)))


def optimizer_name(optimizer: Any) -> str:
    home = type(optimizer).__module__
    for public in ("mindspore.nn", "mindspore.experimental.optim", "mindspore.mint.optim"):
        home = public if home.startswith(f"{public}.") else home
    return f"{home}.{type(optimizer).__name__}"


def settings_by_weight(optimizer: Any) -> list[dict[str, Any]]:
    """As they are for the coming step. Weights with the same settings share one dict."""
    if not isinstance(optimizer, nn.Optimizer):
        found = []
        for group in optimizer.param_groups:
            settings = {name: number_of(value) for name, value in group.items() if name not in ("params", "initial_lr")}
            found += [settings] * len(group["params"])
        return found
    shared = {name: number_of(getattr(optimizer, key)) for key, name in _SETTINGS.items() if hasattr(optimizer, key)}
    if hasattr(optimizer, "beta1") and hasattr(optimizer, "beta2"):
        shared["betas"] = number_of([optimizer.beta1, optimizer.beta2])
    count = len(weights_of(optimizer))
    rates, decays = (_each(optimizer, value, count) for value in (optimizer.learning_rate, optimizer.weight_decay))
    # Outside groups, a weight with "beta" or "gamma" in its name is spared; nn.SGD has the decay in its kernel.
    flags = [True] * count if isinstance(optimizer, nn.SGD) else optimizer.decay_flags
    pairs = [
        (rate, _unscaled(decay, optimizer) if flag else 0.0)
        for rate, decay, flag in zip(rates, decays, flags, strict=True)
    ]
    distinct = {repr(pair): {**shared, "lr": pair[0], "weight_decay": pair[1]} for pair in pairs}
    return [distinct[repr(pair)] for pair in pairs]


def step_count(optimizer: Any) -> int | None:
    """How many updates it has counted. A checkpoint restores this."""
    count = getattr(optimizer, "global_step" if isinstance(optimizer, nn.Optimizer) else "state_step", None)
    return int(number_of(count)) if isinstance(count, Tensor) and count.size == 1 else None


def loss_scale_of(optimizer: Any) -> float:
    """What it divides the gradients by."""
    return float(optimizer.loss_scale) if isinstance(optimizer, nn.Optimizer) else 1.0


def _unscaled(decay: Any, optimizer: Any) -> Any:
    """The decay is added before the gradient is unscaled, so the optimizer keeps it scaled."""
    return (
        float(f"{decay / optimizer.loss_scale:.12g}")
        if isinstance(decay, float) and optimizer.loss_scale != 1
        else decay
    )


def _each(optimizer: Any, setting: Any, count: int) -> list[Any]:
    """A setting is a number or a schedule, for all weights or for each."""
    each = list(setting) if isinstance(setting, tuple | list | nn.CellList) else [setting] * count
    distinct = {id(value): value for value in each}
    now = {key: number_of(v(optimizer.global_step) if isinstance(v, nn.Cell) else v) for key, v in distinct.items()}
    return [now[id(value)] for value in each]


def states_of(optimizer: Any) -> dict[str, list[Tensor]]:
    weights = weights_of(optimizer)
    return {
        _STATES.get(name, name): list(value)
        for name, value in vars(optimizer).items()
        if isinstance(value, ParameterTuple | list)
        and len(value) == len(weights)
        and name != "stat"
        and all(
            isinstance(s, Tensor) and s is not w and s.shape == w.shape for s, w in zip(value, weights, strict=True)
        )
    }
