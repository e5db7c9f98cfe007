"""What the token trace keeps of a model: its modules' settings, and exact digests of its weights."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor
from torch.nn import Module

from trainprobe.collect.backends.pytorch.internals import SITES
from trainprobe.collect.backends.pytorch.names import TREE
from trainprobe.collect.backends.pytorch.record.module_calls import describe_class, settings_of
from trainprobe.collect.backends.pytorch.record.tensor_registry import PLAIN_TENSORS, dtype_name, readable
from trainprobe.collect.module_tree import joined
from trainprobe.store.run.token_trace import DIGESTED, Model, ModuleFacts, Weight

_ROWS, _COLUMNS = 16, 256
_TILE = 1 << 15  # elements, on the host; 512 times as many on an accelerator


@dataclasses.dataclass
class Outline:
    """Of a language model."""

    table: int  # the id of its embedding, which all wrappers around the model share
    vocabulary: int
    paths: dict[int, str]
    weights: int  # elements

    @classmethod
    def of(cls, root: Module) -> Outline | None:
        modules = TREE.walk(root)
        sizes = {key: vars(module).get("num_embeddings") for key, (module, _) in modules.items()}
        tables = [key for key, size in sizes.items() if type(size) is int]
        if not tables:
            return None
        places = [key for key in tables if "pos" in modules[key][1] or modules[key][1].endswith("wpe")]
        table = max(tables, key=lambda key: (key not in places, sizes[key]))
        weights = sum(weight.numel() for weight in root.parameters() if readable(weight))
        return cls(table, int(sizes[table] or 0), {key: path for key, (_, path) in modules.items()}, weights)


def describe_model(root: Module, identity: int, prefix: str) -> Model:
    model, pending = Model(identity, prefix, {}, {}), {}
    for module, path in TREE.walk(root).values():
        cls: type = type(module)
        op, _, (filename, line) = describe_class(cls)
        shown = filename and SITES.shown_name(filename)
        model.modules[path] = ModuleFacts(op, shown, line if shown else 0, settings_of(module))
        for name, weight in module.named_parameters(recurse=False):
            is_plain = type(weight) in PLAIN_TENSORS and readable(weight) and weight.numel() > 0
            model.weights[joined(path, name)] = Weight(weight.numel() * is_plain, dtype_name(weight.dtype), [])
            if is_plain and not weight.is_complex():
                pending[joined(path, name)] = torch.cat([digests_of(weight), _levels_of(weight)])
    for name, digests in pending.items():  # an accelerator is waited for only now
        *sums, changes, pairs = digests.tolist()
        model.weights[name].digests = [digest % 2**32 for digest in sums]
        model.weights[name].levels = round(changes / max(pairs, 1), 3)
    return model


def _levels_of(weight: Tensor) -> Tensor:
    """In a matrix's first rows, once sorted: how many neighbours differ, and how many there are."""
    if weight.dim() < 2:
        return torch.zeros(2, dtype=torch.int32, device=weight.device)
    rows = weight.detach()[(0,) * (weight.dim() - 2)][:_ROWS, :_COLUMNS].bfloat16().float().sort().values
    changes = (rows[:, 1:] != rows[:, :-1]).sum(dtype=torch.int32)
    return torch.stack([changes, torch.full_like(changes, rows[:, 1:].numel())])


def digests_of(weight: Tensor) -> Tensor:
    """Sums over the elements, so they do not depend on how weights are fused, transposed or ordered."""
    totals = []
    for tile in weight.detach().reshape(-1).split(_TILE if weight.is_cpu else 512 * _TILE):
        rounded = tile.new_empty((len(DIGESTED), len(tile)), dtype=torch.float32)
        for row, dtype in zip(rounded, DIGESTED, strict=True):
            row.copy_(tile.to(getattr(torch, dtype)))
        bits = rounded.view(torch.int32)
        mixed = (bits >> 16).add_(bits)
        totals.append(mixed.mul_(mixed).sum(1, dtype=torch.int32))
    return totals[0] if len(totals) == 1 else torch.stack(totals).sum(0, dtype=torch.int32)
