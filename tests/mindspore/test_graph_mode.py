"""Nothing inside a graph is seen, so its batch, its cells' settings and its running statistics are compared."""

import json

import mindspore as ms
import pytest
import torch
from mindspore import nn, ops

import trainprobe
from tests.mindspore import operator_ports, test_capture
from tests.mindspore.test_capture import JOBS, batch
from tests.runs import calls, codes, marker, place


class Normalised(nn.Cell):
    """Its loss does not depend on the scale of its input."""

    def __init__(self, momentum=0.9, approximate=True):
        super().__init__()
        self.first, self.norm = nn.Dense(8, 16, has_bias=False), nn.BatchNorm1d(16, momentum=momentum)
        self.activation, self.dropout, self.last = nn.GELU(approximate), nn.Dropout(p=0.0), nn.Dense(16, 4)

    def construct(self, x):
        return self.last(self.dropout(self.activation(self.norm(self.first(x)))))


class Averaging(Normalised):
    """A statistic of its own, whose rate is no attribute."""

    def __init__(self, rate):
        super().__init__()
        self.rates, self.center = (rate,), ms.Parameter(ops.zeros(8), requires_grad=False)

    def construct(self, x):
        ops.assign(self.center, self.center + self.rates[0] * (x.mean(0) - self.center))
        return self.last(self.norm(self.first(x)))


def built(cls=Normalised, *args, **options):
    ms.set_seed(1)
    return cls(*args, **options).set_train()


COMPILED = ["graph-mode-model-train", "jit-step", "graph-mode"]


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.sampled(3)
def test_a_graph_matches_itself_and_pynative_mode(name, record):
    eager, graph = record(test_capture.fit, built()), record(JOBS[name], built())
    for runs in ((eager, graph), (graph, eager), (graph, graph)):
        comparison = trainprobe.compare(*runs)
        assert comparison.verdict == "match", comparison.findings


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("factors", [(1.2, 1), (1, 1.01)], ids=["inputs", "labels"])
@pytest.mark.sampled(4)
def test_another_batch_is_found_across_modes(name, factors, record, monkeypatch):
    eager = record(test_capture.fit, built())
    monkeypatch.setattr(test_capture, "batch", lambda n: tuple(a * f for a, f in zip(batch(n), factors, strict=True)))
    graph = record(JOBS[name], built())
    for runs in ((eager, graph), (graph, eager)):
        assert place(trainprobe.compare(*runs), "phase", "step") == ("input", 0)


def test_a_batch_that_is_prepared_inside_the_graph_is_no_fault(record):
    def preparing(step):
        def whole(x, y):
            return step(x / 4, y)

        return whole

    eager = record(lambda: test_capture.fit(built(), wrap=preparing))
    graph = record(lambda: test_capture.fit(built(), wrap=lambda step: ms.jit(preparing(step))))
    comparison = trainprobe.compare(eager, graph)
    assert comparison.verdict == "match", comparison.findings


@pytest.mark.parametrize("bench", ["value-and-grad", "jit-step"])
def test_a_statistic_that_is_updated_differently_is_found(bench, record):
    runs = record(JOBS[bench], built(Averaging, 0.1)), record(JOBS["jit-step"], built(Averaging, 0.11))
    comparison = trainprobe.compare(*runs)
    assert codes(comparison, "error") == ["statistic-differs"] and "`center`" in comparison.findings[0].message


def test_a_graph_has_the_settings_that_its_cells_have_in_pynative_mode(record):
    eager, graph = (record(JOBS[name], built(approximate=False)) for name in ("value-and-grad", "jit-step"))
    seen = {call["module"]: json.loads(call["args"]) for call in calls(eager, kind="module", phase="forward")}
    assert marker(graph)["module_settings"] == seen
    assert (seen["activation"]["approximate"], seen["dropout"]["p"], seen["norm"]["eps"]) == ("none", 0, 1e-5)


@pytest.mark.parametrize("bench", ["model-train", "graph-mode-model-train"])
def test_another_momentum_is_found(bench, record):
    runs = record(JOBS[bench], built()), record(JOBS["graph-mode-model-train"], built(momentum=0.1))
    assert place(trainprobe.compare(*runs), "module", "step") == ("norm", 0)


def test_an_epsilon_inside_a_graph_is_compared_with_pytorchs(record):
    bench = record(operator_ports.fit_original, lambda: torch.nn.LayerNorm(8), (6, 8), 1)
    for epsilon, expected in ((1e-5, []), (1e-7, ["setting-differs"])):
        port = test_capture.in_graph_mode(
            lambda e: operator_ports.fit_port(lambda: nn.LayerNorm([8], epsilon=e), (6, 8), 1)
        )
        assert codes(trainprobe.compare(bench, record(port, epsilon)), "error")[:1] == expected
