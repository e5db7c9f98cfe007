"""What a cell's class, and a call of it, are recorded as."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from mindspore import nn

from trainprobe.collect.backends.mindspore.config.configuration import SITES
from trainprobe.collect.backends.mindspore.layers import dropout_rate
from trainprobe.collect.backends.mindspore.values import tensors_in
from trainprobe.collect.callsite import Site
from trainprobe.collect.record.arguments import Named

_RECURRENCES = ("LSTM", "GRU", "RNN_RELU", "RNN_TANH", "")  # by PyTorch's names


@functools.lru_cache(maxsize=4096)
def describe_cell(cls: Any) -> tuple[str, tuple[str, ...], Site]:
    """A cell class's name, its construct's parameters, and where that is written."""
    home = next((h for h in ("mindspore.nn", "mindspore.mint.nn") if cls.__module__.startswith(h)), cls.__module__)
    code = getattr(inspect.unwrap(cls.construct), "__code__", None)
    if code is None:
        return f"{home}.{cls.__name__}", (), ("", 0)
    site = SITES.shown_name(code.co_filename), code.co_firstlineno
    return f"{home}.{cls.__name__}", code.co_varnames[1 : code.co_argcount], site


def cell_settings(cell: Any) -> dict[str, Any]:
    """Its mode, its public floats, and the settings that choose a formula."""
    settings: dict[str, Any] = {
        key: value for key, value in vars(cell).items() if type(value) is float and key[0] != "_"
    }
    if isinstance(approximate := vars(cell).get("approximate"), bool | str):
        settings["approximate"] = approximate if isinstance(approximate, str) else ("none", "tanh")[approximate]
    if isinstance(cell, nn.Dropout):  # it takes its rate in two forms, and keeps the default of the other
        settings.pop("keep_prob", None)
        settings["p"] = dropout_rate(cell)
    if "momentum" in settings and type(cell).__module__ == nn.BatchNorm2d.__module__:  # it keeps the complement
        settings["given_momentum"] = round(1 - settings.pop("momentum"), 12)
    if isinstance(cell, nn.RNN | nn.GRU | nn.LSTM):
        settings |= {name: getattr(cell, name) for name in ("batch_first", "bidirectional", "num_layers")}
        settings["mode"] = next(
            mode for mode in _RECURRENCES if mode.replace("_", "") in type(cell.rnn).__name__.upper()
        )
    return settings | {"training": cell.training}


def named_tensors(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
    return tensors_in({names[i] if i < len(names) else f"arg{i}": arg for i, arg in enumerate(args)} | kwargs)
