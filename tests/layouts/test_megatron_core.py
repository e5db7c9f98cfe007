"""megatron-core's own GPT, with grouped queries and a gated MLP, on the CPU."""

import contextlib

import pytest
import torch

import trainprobe
from tests.runs import codes, marker, place
from tests.train.ranks import on_ranks

pytestmark = pytest.mark.acceptance


def train(run, forgets_all_reduce=False, collect=trainprobe.record):
    torch.cuda.current_device = lambda: "cpu"
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.transformer_config import TransformerConfig

    CudaRNGStatesTracker.fork = lambda self, name=None: contextlib.nullcontext()
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel(torch.distributed.get_world_size())
    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=8,
        num_query_groups=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=torch.distributed.get_world_size(),
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=512, max_sequence_length=32)
    model.decoder.layers[1].mlp.linear_fc2.explicit_expert_comm = forgets_all_reduce
    optimizer, hidden = torch.optim.AdamW(model.parameters()), torch.ones(1, 1, 32, 32).triu(1).bool()
    with collect(run):
        for step in range(3):
            tokens = torch.randint(512, (2, 33), generator=torch.Generator().manual_seed(step))
            model(tokens[:, :-1], torch.arange(32).expand(2, -1), hidden, labels=tokens[:, 1:]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def test_its_tensor_parallelism_against_one_process(tmp_path):
    for name, world in (("one", 1), ("two", 2), ("faulty", 2)):
        on_ranks(world, train, tmp_path / name, name == "faulty")
    healthy = trainprobe.compare(tmp_path / "one", tmp_path / "two")
    assert (healthy.verdict, codes(healthy)) == ("match", [])
    assert {shard["source"] for shard in marker(tmp_path / "two")["shards"]} == {"megatron"}
    faulty = trainprobe.compare(tmp_path / "one", tmp_path / "faulty")
    assert (*place(faulty, "module"), *codes(faulty)) == ("decoder.layers.1.mlp.linear_fc2", "sum-missing")
