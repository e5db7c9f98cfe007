"""Two checkpoints, with their tensors in one form, and what the tensors' names tell."""

from __future__ import annotations

import functools
import itertools
import re

import numpy as np

from trainprobe.formats.checkpoints.detection import open_checkpoint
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


def open_checkpoints(bench_path: str, target_path: str) -> tuple[Tensors, Tensors]:
    bench, target = open_checkpoint(bench_path), open_checkpoint(target_path)
    return _unstack_experts(bench, target), _unstack_experts(target, bench)


def is_training_state(name: str) -> bool:
    """What a checkpoint holds beside the model."""
    return bool(_TRAINING_STATE.search(name))


def plain_name(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPERS] or [name]
    modules = itertools.dropwhile(_CONTAINER.fullmatch, parts[:-1])
    return ".".join([*modules, _SPELLINGS.get(parts[-1], parts[-1])])


def _unstack_experts(tensors: Tensors, other: Tensors) -> Tensors:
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
