"""Healthy jobs match, and each planted mismatch is named with its module."""

import numpy as np
import pytest
import torch

import trainprobe
from tests.by_token import cases, handwritten, jobs, variations
from tests.runs import codes

HEALTHY = cases.HEALTHY | variations.HEALTHY | handwritten.HEALTHY
FAULTS = cases.FAULTS | variations.FAULTS | handwritten.FAULTS
QUICK = {"continuous batching", "stale fused weight", "temperature", "router"}


def each(names, dtypes=("bfloat16", "float32")):
    return [
        pytest.param(name, getattr(torch, dtype), id=f"{name}-{dtype}", marks=marks)
        for name in names
        for dtype in dtypes
        for marks in [() if name in QUICK and dtype == "bfloat16" else pytest.mark.acceptance]
    ]


@pytest.mark.parametrize(("name", "dtype"), each(HEALTHY))
def test_a_healthy_job_matches_and_trains_as_it_does_alone(record, name, dtype):
    result = trainprobe.compare(record(HEALTHY[name](dtype)), by_token=True)
    assert result.verdict == "match", result.findings
    assert result.compared["decoded"] >= 12 and result.gap["mean"] < 0.02
    assert record.result == HEALTHY[name](dtype)()


@pytest.mark.parametrize(("name", "dtype"), each(FAULTS))
def test_a_mismatch_is_named(record, name, dtype):
    job, code, module = FAULTS[name]
    result = trainprobe.compare(record(job(dtype)), by_token=True)
    assert (result.verdict, codes(result, "error"), result.origin["module"]) == ("diverged", [code], module)


@pytest.mark.parametrize(("name", "dtype"), each(variations.UNSURE, ["float32"]))
def test_too_little_evidence_is_no_match(record, name, dtype):
    job, code = variations.UNSURE[name]
    result = trainprobe.compare(record(job(dtype)), by_token=True)
    assert (result.verdict, result.findings[0].code) == ("inconclusive", code)


def test_the_table_has_each_tokens_true_gap_and_the_first_wrong_token(record):
    seen = {}

    def generate(engine, prompts):
        settings = {"do_sample": True, "top_k": 0, "output_logits": True, "return_dict_in_generate": True}
        seen["generated"] = engine.generate(torch.tensor(prompts[1::2]), max_new_tokens=9, **settings)
        return seen["generated"].sequences.tolist()

    def score(model, sequences):
        ids, seen["logits"] = jobs.right_padded(model, sequences[::-1])
        return ids, seen["logits"]

    result = trainprobe.compare(
        record(jobs.Job(jobs.model_of(), generate, score, variations.late_softmax)), by_token=True
    )
    drawn = seen["generated"].sequences[:, 9:, None]
    ours = torch.stack(seen["generated"].logits, 1).log_softmax(-1).gather(-1, drawn)
    theirs = seen["logits"][:, 8:-1].detach().log_softmax(-1).gather(-1, drawn)
    gaps = [token["gap"] for token in result.tokens if token["gap"] is not None]
    assert gaps == pytest.approx((ours - theirs).flatten().tolist(), abs=1e-5)
    assert result.origin["token"] == {"sequence": 0, "index": 13, "is_decoded": True}
    assert result.layers == ["model.layers.0", f"{cases.ATTENTION}.o_proj (input)", "model.layers.1", "(logits)"]
    is_wrong = np.array([token["errors"][:3] for token in result.tokens]) > 1e-4
    assert is_wrong.tolist() == [[False, token["index"] >= 13, token["index"] >= 13] for token in result.tokens]


@pytest.mark.acceptance
def test_stale_weights_are_dated(record):
    result = trainprobe.compare(record(cases.FAULTS["stale copy"][0](torch.bfloat16)), by_token=True)
    assert (result.origin["step"], result.findings[0].evidence["weights_of_step"]) == (1, 0)


@pytest.mark.acceptance
@pytest.mark.parametrize("is_hidden", [False, True])
def test_near_ties_in_routing_are_no_fault(record, is_hidden):
    """A fused kernel hides the engine's choice."""

    def engine(model):
        for layer in model.model.layers if is_hidden else ():
            layer.mlp.forward = hidden(layer.mlp)
        return cases.eager(model)

    def hidden(block):
        def forward(states):
            with torch._C.DisableTorchFunction():
                flat = states.flatten(0, 1)
                _, weights, chosen = block.gate.forward(flat)
                return block.experts.forward(flat, chosen, weights).view_as(states)

        return forward

    job = jobs.Job(
        jobs.experts(torch.bfloat16, layers=4), engine=engine, prompts=lambda _: jobs.prompts_of(0, [20] * 8)
    )
    result = trainprobe.compare(record(job), by_token=True)
    assert (result.verdict, codes(result)) == ("match", [] if is_hidden else ["near-tie"])


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_a_pretrained_model_matches_in_bfloat16(record, name):
    """These have massive activations and sharp attention, which random weights lack."""
    import transformers

    rates = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"] * ("gpt2" in name), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **rates)
    texts = ["The history of the Roman Empire begins with", "def fibonacci(n):\n    if n <= 1:\n", "Once upon a time,"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    job = jobs.Job(model, lambda engine, _: jobs.generate(engine, prompts, 20), engine=cases.eager)
    result = trainprobe.compare(record(job), by_token=True)
    assert result.verdict == "match", result.findings
