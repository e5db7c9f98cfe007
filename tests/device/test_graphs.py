"""Steps that are captured into a graph, and replayed."""

import pytest
import torch

import trainprobe
from tests.device.kernels import assert_outcome, batch, compared, model_with, recorded, train
from tests.runs import steps
from tests.simulated import on_device
from trainprobe.store.run.reader import open_run


def job(warm_up=None, *, captures_optimizer=True, scales=False, results=None):
    """Five steps, of which those from `warm_up` on are replays."""

    def run():
        from torch_npu import simulation

        model, x, graph = model_with(), batch(0), torch.npu.NPUGraph()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("npu", init_scale=4.0, enabled=scales)

        def passes():
            scaler.scale(model(x).square().mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)

        for step in range(5):
            x.copy_(batch(step))
            if warm_up is None or step <= warm_up:
                optimizer.zero_grad()
            if step == warm_up:
                with torch.npu.graph(graph):
                    before = simulation.counts()
                    passes()
                    if captures_optimizer:
                        optimizer.step()
                    after = simulation.counts()
                if results is not None:
                    results.append([after[name] - before[name] for name in ("kernels", "to_host", "to_device")])
            is_replayed = warm_up is not None and step >= warm_up
            graph.replay() if is_replayed else passes()
            if not (is_replayed and captures_optimizer):
                optimizer.step()
        if results is not None:
            results.append(model.middle.weight.tolist())

    return run


@on_device
@pytest.mark.parametrize("collector", ["record", "monitor", "memory"])
def test_a_capture_holds_only_the_jobs_kernels(tmp_path, collector):
    plain, observed = [], []
    job(1, scales=True, results=plain)()
    with getattr(trainprobe, collector)(tmp_path / "run"):
        job(1, scales=True, results=observed)()
    assert observed == plain


@on_device
@pytest.mark.parametrize("captures_optimizer", [False, True])
@pytest.mark.parametrize("warm_up", [1, 3])
def test_replayed_steps_are_counted_and_forbid_a_match(tmp_path, warm_up, captures_optimizer):
    graphed = job(warm_up, captures_optimizer=captures_optimizer)
    for bench in (job(), graphed):
        comparison = compared(tmp_path, bench, graphed)
        assert_outcome(comparison, ("inconclusive", "graph-replayed"))
    eager = open_run(recorded(tmp_path, job()))
    assert comparison.runs[1].losses.by_step == pytest.approx(eager.losses.by_step, rel=1e-4)
    assert steps(comparison.runs[1].folder.path) == [0, 1][:warm_up]


@on_device
def test_a_job_with_nothing_but_replays_says_so(tmp_path):
    run = recorded(tmp_path, job(0))
    with pytest.raises(trainprobe.TrainprobeError, match="replays a captured graph"):
        trainprobe.compare(run, run)


@on_device
def test_a_graph_inside_a_module_is_seen_at_its_boundaries(tmp_path):
    def graphed(factor):
        def function(module, x):
            if not hasattr(module, "graph"):
                module.graph, module.given = torch.npu.NPUGraph(), torch.zeros_like(x)
                with torch.npu.graph(module.graph):
                    module.result = module.given.cos() * factor
            module.given.copy_(x.detach())
            module.graph.replay()
            return x @ module.weight + module.result

        return lambda: train(model_with(function), passes=2, steps=3)

    assert_outcome(compared(tmp_path, graphed(1.0), graphed(1.0)), "match")
    assert_outcome(compared(tmp_path, graphed(1.0), graphed(1.01)), ("middle", "forward"))
