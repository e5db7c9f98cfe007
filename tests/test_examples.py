"""Pretrained models from the Hugging Face Hub, recorded through the command."""

import pytest
import torch
import transformers

import trainprobe
from tests.runs import ROOT, codes, fit, place, run_command
from tests.suite import fused
from tests.suite.kernels import OtherKernels

EXAMPLES = {
    "finetune_gpt2.py": ("forward", "transformer.h.7.mlp.act", "torch.nn.functional.gelu"),
    "finetune_smollm2.py": ("backward", "model.layers.20.mlp.act_fn", "torch.nn.functional.silu"),
}


@pytest.mark.acceptance
@pytest.mark.parametrize("script", EXAMPLES)
def test_the_planted_fault_is_found_among_honest_differences(script, tmp_path):
    variants = {"bench": [], "healthy": ["--attention", "eager"], "faulty": ["--attention", "eager", "--fault"]}
    for name, words in variants.items():
        options = ["-o", tmp_path / name, "--no-dropout"]
        done = run_command("record", *options, ROOT / "examples" / script, *words, OMP_NUM_THREADS="2")
        assert done.returncode == 0, done.stderr
    healthy = trainprobe.compare(tmp_path / "bench", tmp_path / "healthy")
    assert (healthy.verdict, healthy.compared["steps"]) == ("match", [0, 1, 2])
    faulty = trainprobe.compare(tmp_path / "bench", tmp_path / "faulty")
    assert place(faulty, "phase", "module", "op", "step") == (*EXAMPLES[script], 0)
    assert len(codes(faulty, "error")) == 1


@pytest.mark.acceptance
def test_a_custom_norm_in_a_pretrained_bfloat16_model(record):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "Gradient clipping keeps one bad batch from throwing the weights far off, which matters most early on."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]

    def run(function):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()
        for norm in [module for module in model.modules() if function and "RMSNorm" in type(module).__name__]:
            norm.forward = lambda x, norm=norm: function.apply(x, norm.weight, None, norm.variance_epsilon, False, 0)
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        with OtherKernels(model, rounds_differently=bool(function)):
            return record(fit, model, 2, lambda model, _: model(tokens, labels=tokens, use_cache=False).loss, optimizer)

    bench = run(None)
    healthy = trainprobe.compare(bench, run(fused.Norm))
    assert healthy.verdict == "match", healthy.findings
    assert place(trainprobe.compare(bench, run(fused.NormWithoutMean)), "phase", "module") == ("backward", "model.norm")
