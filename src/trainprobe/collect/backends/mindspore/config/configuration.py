"""The configuration of a running MindSpore job."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Tensor, communication, nn, ops

from trainprobe.collect.backends.mindspore import optimizers, values
from trainprobe.collect.backends.mindspore.config.switches import framework_settings
from trainprobe.collect.backends.mindspore.fingerprints import Fingerprints, is_on_accelerator, statistics
from trainprobe.collect.backends.mindspore.internals import no_grad
from trainprobe.collect.backends.mindspore.names import named_weights, subclasses
from trainprobe.collect.backends.mindspore.operators import RANDOM
from trainprobe.collect.backends.mindspore.randomness import generators
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.config.configuration import BaseConfiguration, Call
from trainprobe.collect.config.draws import DrawLog
from trainprobe.collect.patches import Patches
from trainprobe.numerics import fingerprint
from trainprobe.store.config import Setting, TensorSummary
from trainprobe.store.run.schema import Role

SITES = CallSites(os.path.dirname(mindspore.__file__))
_SAMPLE = 4096


class Configuration(BaseConfiguration):
    model_type = nn.Cell

    def __init__(self) -> None:
        super().__init__(DrawLog(SITES, generators, bool))
        self._patches = Patches()
        self._is_graph = False
        self.watch_draws()

    @contextlib.contextmanager
    def batch_of_graph(self, is_graph: bool = True) -> Iterator[None]:
        """A graph takes more than its model does, such as the labels. Its batch is named so that this is known."""
        self._is_graph = is_graph
        try:
            yield
        finally:
            self._is_graph = False

    def add_pass(self, models: Sequence[Any], call: Call | None, *, weights: bool, sees_draws: bool = True) -> None:
        named = {"graph": call} if self._is_graph and call is not None else call
        super().add_pass(models, named, weights=weights, sees_draws=sees_draws)

    def rank_and_world_size(self) -> tuple[int, int]:
        if communication.GlobalComm.INITED:
            return communication.get_rank(), communication.get_group_size()
        rank, size = (
            next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), default)
            for names, default in (
                (("MS_NODE_ID", "RANK_ID", "RANK"), 0),
                (("MS_WORKER_NUM", "RANK_SIZE", "WORLD_SIZE"), 1),
            )
        )
        return rank, size

    def watch_draws(self) -> None:
        """Primitives are watched at `__call__`, which the graph compiler never reads."""
        self.draws.watch_host()
        self.draws.watch(mindspore, "mindspore", ["set_seed", "manual_seed"])
        if not self._patches:
            for cls in _random_primitives():
                self._patches.set(cls, "__call__", self._noting(cls, vars(cls).get("__call__")))

    def _noting(self, cls: Any, original: Callable[..., Any] | None) -> Callable[..., Any]:
        def __call__(primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.draws.is_listening() and getattr(primitive, "keep_prob", 0) != 1:
                self.draws.note(f"mindspore.ops.{cls.__name__}")
            if original is None:
                return super(cls, primitive).__call__(*args, **kwargs)  # type: ignore[misc]
            return original(primitive, *args, **kwargs)

        return __call__ if original is None else functools.wraps(original)(__call__)

    def end_set_up(self) -> None:
        """The same hooks serve throughout."""

    def close(self) -> None:
        super().close()
        self._patches.undo()

    def _switches(self, models: Sequence[nn.Cell], call: Call | None) -> list[Setting]:
        return framework_settings(models)

    def _optimizer_groups(self, optimizer: Any) -> list[dict[str, Any]]:
        settings = optimizers.settings_by_weight(optimizer)
        counts = collections.Counter(map(id, settings))
        scale = {"loss_scale": factor} if (factor := optimizers.loss_scale_of(optimizer)) != 1 else {}
        return [
            {**group, **scale, "tensors": counts[key]}
            for key, group in {id(group): group for group in settings}.items()
        ]

    def _weights(self, model: nn.Cell) -> Iterable[tuple[Role, str, Any]]:
        return named_weights(model)

    def _summarise(self, tensors: Any, buffers: Collection[str] = ()) -> dict[str, TensorSummary]:
        summaries = {}
        for name, tensor in values.tensors_in(tensors):
            summary = summaries[name] = TensorSummary(dtype=values.dtype_name(tensor.dtype), is_buffer=name in buffers)
            if values.is_readable(tensor):
                summary.shape = list(tensor.shape)
                _add_values(summary, tensor)
        return summaries


@functools.cache
def _random_primitives() -> list[type]:
    own = (cls for cls in subclasses(ops.Primitive) if "<locals>" not in cls.__qualname__)
    return [
        cls for cls in own if RANDOM.search(cls.__name__) and not cls.__name__.endswith(("Grad", "GradExt", "DoMask"))
    ]


def _add_values(summary: TensorSummary, tensor: Tensor) -> None:
    table = Fingerprints()
    found = table.collect([table.add(tensor)])
    row, summary.digest = found.rows[0], int(found.digests[0])
    summary.norm, summary.fingerprint = float(row[fingerprint.NORM]), base64.b64encode(row.astype("<f4").data).decode()
    if not tensor.size:
        return
    summary.min, summary.max, summary.mean = map(float, statistics(tensor))
    if summary.dtype != "float32" or summary.min == summary.max:
        return
    with np.errstate(all="ignore"), no_grad():
        sample = values.to_numpy(tensor.reshape(-1)[:_SAMPLE] if is_on_accelerator(tensor) else tensor).flat[:_SAMPLE]
        if np.any(sample % 1):
            if not np.any(sample.view(np.uint32) & 0xFFFF):
                summary.fits = "bfloat16"
            elif np.array_equal(sample.astype(np.float16), sample):
                summary.fits = "float16"
