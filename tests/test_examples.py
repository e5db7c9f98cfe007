"""Pretrained models from the Hugging Face Hub, recorded through the command."""

import pytest

import trainprobe
from tests.runs import ROOT, codes, place, run_command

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
