"""The checks of data loaders, and of a model's modes."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.runs import Lambda, fit, mlp
from tests.selfcheck.results import fault, held


class Noisy:
    def __init__(self, source):
        self.source, self.generator = source, np.random.default_rng(0)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        draws = {"own": self.generator.random, "python": random.random, "numpy": np.random.random, "none": float}
        return torch.arange(16.0).roll(index) + index + draws[self.source]()


def train_on(loader):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for batch in loader:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def seed_own(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.generator = np.random.default_rng(info.seed)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("source", "start", "is_shared"),
    [
        ("own", None, True),
        ("own", seed_own, False),
        ("python", lambda worker: random.seed(7), True),
        ("python", None, False),
        ("numpy", None, False),
        ("none", lambda worker: random.seed(7), False),
    ],
)
def test_workers_must_draw_numbers_of_their_own(check, source, start, is_shared):
    result = check(train_on, DataLoader(Noisy(source), 4, num_workers=2, worker_init_fn=start))
    assert fault(result)[0] == "workers-share-seed" if is_shared else ("loading" in held(result)) == (source != "none")


COLLATORS = {
    "stacks": (torch.stack, False),
    "packs and cuts": (lambda samples: torch.cat(samples)[:96].view(-1, 16), False),
    "adds noise": (lambda samples: torch.stack(samples) + torch.randn(16), False),
    "keeps the first": (lambda samples: samples[0][None], True),
    "repeats the last": (lambda samples: torch.stack([samples[-1] for _ in samples]), True),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", COLLATORS)
def test_a_batch_must_depend_on_its_samples(check, name):
    collate, drops = COLLATORS[name]
    result = check(train_on, DataLoader(Noisy("numpy"), 8, collate_fn=collate))
    assert fault(result)[0] == "samples-dropped" if drops else "loading" in held(result)


def test_dropout_must_be_off_in_eval_mode(check):
    code, module, line = fault(check(fit, mlp(Lambda(lambda x: F.dropout(x, 0.1)))))
    assert (code, module) == ("dropout-in-evaluation", "1") and "F.dropout" in line
    assert "modes" in held(check(fit, mlp(nn.Dropout(0.1), Lambda(lambda x: x + torch.randn_like(x)))))


class FreezesLate(nn.Sequential):
    def train(self, mode=True):
        self[0].requires_grad_(False)
        return super().train(mode)


def test_a_weight_that_train_freezes_must_not_be_trained(check):
    model = FreezesLate(*mlp())
    assert fault(check(fit, model))[:2] == ("frozen-weight-trained", "0") and model[0].weight.requires_grad
    assert "modes" in held(check(fit, model.train()))
