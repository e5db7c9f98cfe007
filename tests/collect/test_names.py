"""Python gives a freed tensor's id to the next tensor, which must not take the freed one's name."""

import weakref

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import trainprobe
from tests.runs import fit, mlp
from trainprobe.collect.backends.pytorch.names import Names
from trainprobe.store.run.schema import Role


def plain():
    return torch.ones(4)


def parameter():
    return nn.Parameter(torch.ones(4))


def with_main_gradient():
    weight = parameter()
    weight.main_grad = plain()
    return weight


def known(model):
    names = Names()
    names.path(model, search=True)
    return names


@pytest.mark.parametrize(
    ("group", "old", "new"),
    [
        ("_buffers", plain, plain),
        ("_parameters", plain, plain),  # FSDP's views of its flat parameter
        ("_parameters", parameter, plain),
        ("_parameters", parameter, parameter),
        ("_parameters", with_main_gradient, plain),
    ],
)
def test_a_tensor_does_not_take_the_name_of_a_freed_one(group, old, new):
    model = nn.Linear(4, 4)
    getattr(model, group).update({f"old{number}": old() for number in range(200)})
    names, freed = known(model), set(map(id, getattr(model, group).values()))
    getattr(model, group).clear()
    heirs = [tensor for tensor in [new() for _ in range(5000)] if id(tensor) in freed]
    assert heirs
    assert {names.weight(tensor) for tensor in heirs} == {(Role.PARAMETER, "") if new is parameter else None}


def test_a_weight_keeps_its_name_when_it_is_put_aside_or_gets_other_data():
    model = nn.BatchNorm1d(4)
    names, weight, mean = known(model), model.weight, model.running_mean
    model.weight, model.running_mean, weight.data = parameter(), plain(), torch.ones(2)
    torch.utils.swap_tensors(model.bias, parameter())
    found = [names.weight(tensor)[1] for tensor in (weight, mean, model.weight, model.bias)]
    assert found == ["weight", "running_mean", "weight", "bias"]


def test_names_keep_nothing_of_a_deleted_model():
    model = nn.Linear(4, 4)
    model.weight = with_main_gradient()
    names, references = known(model), list(map(weakref.ref, (model.weight.main_grad, model.bias)))
    del model
    assert names.models() == [] and [reference() for reference in references] == [None, None]


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean + torch.stack([torch.from_numpy(row) for row in np.ones((20, 32), "float32")]).mean(0)


def test_a_model_that_replaces_its_buffers_has_each_name_on_one_tensor(tmp_path):
    with trainprobe.record(tmp_path / "run", steps="0-2"):
        fit(mlp(*(Average() for _ in range(40))))
    for step in range(3):
        rows = pq.read_table(tmp_path / f"run/rank0/step{step}/tensors.parquet").to_pylist()
        named = [(row["name"], row["role"]) for row in rows if row["name"].endswith(".mean")]
        assert named == [(f"{number}.mean", "buffer") for number in range(1, 41)]
