"""The suite's models: healthy in each precision, and with a non-finite value planted at random."""

import collections

import pytest

import trainprobe
from tests.overflow.random_places import count_kernels, plant
from tests.suite.training import Job, prepare, train

MODELS = ("llama", "gpt2", "bert", "t5", "mixtral", "vit", "resnet", "convnext")
PRECISIONS = ("float32", "autocast", "bfloat16", "float16")
DRAWS = 30


def slow(*values):
    return pytest.param(*values, marks=[] if values == ("llama", "float16", "api") else pytest.mark.acceptance)


@pytest.mark.parametrize(
    ("model", "precision", "level"),
    [slow(model, precision, level) for model in MODELS for precision in PRECISIONS for level in ("api", "module")],
)
def test_a_healthy_model_is_silent(record, model, precision, level):
    job = Job(model, precision, attention="eager" if level == "api" else "sdpa", clip=True, steps=2)
    trace = trainprobe.overflow(record(train, job, prepare(job), level=level))
    assert (trace.verdict, trace.findings) == ("finite", [])


@pytest.mark.acceptance
@pytest.mark.parametrize("level", ["api", "module"])
def test_values_planted_at_random(tmp_path, level):
    """With -s, it prints the figures."""
    counts = collections.Counter()
    for number, model in enumerate(MODELS):
        job = Job(model, PRECISIONS[number % 3], attention=("eager", "sdpa")[number % 2], steps=1)
        kernels = count_kernels(job)
        for seed in range(DRAWS):
            outcome = plant(job, kernels, 1000 * number + seed, tmp_path / f"{model}{seed}", level)
            assert (outcome.trace.verdict == "non-finite") >= outcome.did_harm  # never a false all-clear
            counts["harmful" if outcome.did_harm else "harmless", "right" if outcome.is_right else "wrong"] += 1
            if not outcome.is_right:
                print(model, outcome.kernel, outcome.phase, outcome.module, "->", outcome.trace.origin)
    print(level, dict(counts))
    assert counts["harmful", "right"] + counts["harmless", "right"] >= 0.85 * counts.total()
