"""Which tensor of the benchmark each of the target's stands for."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable

import numpy as np

from trainprobe.analysis.compare.align.mapping import Mapping
from trainprobe.analysis.compare.distance import GROSS
from trainprobe.errors import TrainprobeError
from trainprobe.formats.checkpoints.stored import Array, Stored, Tensors

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_backbone"}
_CONTAINER = re.compile(r"(model|net|network)(_state(_dict)?)?|state_dict|app")
_SPELLINGS = {
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_TRAINING_STATE = re.compile(
    r"(^|[.:_])(optim(izer)?s?|opt|exp_avg(_sq)?|rng|scheduler|scaler)($|[._])|^(moments?[12]?|adam_[mv]|accum|stat)\."
    r"|(^|\.)(global_step|learning_rate|momentum|beta[12]_power|(state_)?step|epoch|(step|epoch)_num|loss(_scale)?)$"
)
_SAMPLES = 256


def is_training_state(name: str) -> bool:
    """What a checkpoint holds beside the model."""
    return bool(_TRAINING_STATE.search(name))


def plain_name(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPERS] or [name]
    modules = itertools.dropwhile(_CONTAINER.fullmatch, parts[:-1])
    return ".".join([*modules, _SPELLINGS.get(parts[-1], parts[-1])])


def unstack_experts(tensors: Tensors, other: Tensors) -> Tensors:
    """The trainer stacks a layer's experts, and Hugging Face's files list them."""
    result, others = {}, set(map(plain_name, other))
    for name, tensor in tensors.items():
        module, _, weight = name.rpartition(".")
        if len(tensor.shape) == 3 and plain_name(f"{module}.0.{weight}.weight") in others:
            for number in range(tensor.shape[0]):
                read = functools.partial(_one_of, tensor, number)
                result[f"{module}.{number}.{weight}.weight"] = Stored(tensor.shape[1:], tensor.dtype, read)
        else:
            result[name] = tensor
    return result


def _one_of(stack: Stored, number: int) -> Array:
    return np.array(_whole_stack(stack)[number])


@functools.lru_cache(maxsize=1)
def _whole_stack(stack: Stored) -> Array:
    return stack.read()


class Pairing:
    """`pairs` leads from the target's names to the benchmark's, and `how` says what paired them."""

    def __init__(self, bench: Tensors, target: Tensors, mapping: Mapping | None) -> None:
        self.pairs: dict[str, str] = {}
        self.how: dict[str, str] = {}
        self.lone_bench, self.lone_target = dict(bench), dict(target)
        if mapping is not None:
            self._by_mapping(mapping)
        self._by_key("name", lambda name, tensor: name)
        self._by_key("spelling", lambda name, tensor: plain_name(name))
        self._by_values()
        # What is left of a renamed model is what differs. In one that kept its names, it is missing.
        if "values" in self.how.values():
            self._by_key("shape", lambda name, tensor: (*_kind(name, tensor), _numbers(name)))
            self._by_key("shape", _kind)

    def _pair(self, ours: str, theirs: str, how: str) -> None:
        self.pairs[theirs], self.how[theirs] = ours, how
        del self.lone_bench[ours], self.lone_target[theirs]

    def _by_mapping(self, mapping: Mapping) -> None:
        for theirs, ours in mapping.weights.items():
            for side, name, tensors in (("target", theirs, self.lone_target), ("benchmark", ours, self.lone_bench)):
                if name not in tensors:
                    raise TrainprobeError(f"the mapping names {name[:200]!r}, which the {side} lacks; correct it")
            self._pair(ours, theirs, "mapping")
        spelled = {plain_name(name): name for name in self.lone_bench}
        for theirs in list(self.lone_target):
            if (renamed := mapping.bench_name(theirs)) != theirs:
                ours = renamed if renamed in self.lone_bench else spelled.get(plain_name(renamed), "")
                if ours in self.lone_bench:
                    self._pair(ours, theirs, "mapping")

    def _groups(self, key: Callable[[str, Stored], Hashable]) -> list[tuple[list[str], list[str]]]:
        groups: dict[Hashable, tuple[list[str], list[str]]] = collections.defaultdict(lambda: ([], []))
        for which, tensors in enumerate((self.lone_bench, self.lone_target)):
            for name, tensor in tensors.items():
                groups[key(name, tensor)][which].append(name)
        return [group for group in groups.values() if all(group)]

    def _by_key(self, how: str, key: Callable[[str, Stored], Hashable]) -> None:
        for ours, theirs in self._groups(key):
            if len(ours) == len(theirs) == 1:
                self._pair(ours[0], theirs[0], how)

    def _by_values(self) -> None:
        """The closest first. Among equals, such as norms that are all ones, names and then order decide."""
        for ours, theirs in self._groups(_kind):
            samples = np.stack([_sample(self.lone_bench[name]) for name in ours])
            norms = np.maximum(np.linalg.norm(samples, axis=1), 1e-30)
            candidates = []
            for place, name in enumerate(theirs):
                errors = np.linalg.norm(samples - _sample(self.lone_target[name]), axis=1) / norms
                for other in np.flatnonzero(errors <= min(GROSS, 2 * errors.min())).tolist():
                    unlike = _numbers(ours[other]) != _numbers(name)
                    candidates.append((errors[other], unlike, abs(other - place), ours[other], name))
            for *_, our_name, their_name in sorted(candidates):
                if our_name in self.lone_bench and their_name in self.lone_target:
                    self._pair(our_name, their_name, "values")


def _kind(name: str, tensor: Stored) -> tuple[Hashable, ...]:
    return tensor.shape, "float" in tensor.dtype, is_training_state(name)


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part.isdecimal())


def _sample(tensor: Stored) -> Array:
    size = math.prod(tensor.shape)
    places = np.arange(size) if size <= _SAMPLES else np.random.default_rng(0).integers(size, size=_SAMPLES)
    values: Array = tensor.read().flat[places].real.astype(np.float64)
    return np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0).clip(-1e100, 1e100)
