"""Twelve steps in somebody else's training loop, named by the first argument. It prints a checksum of its state."""

import hashlib
import os
import random
import sys
import tempfile
import time

import torch

STEPS, LENGTH, VOCABULARY = int(os.environ.get("STACK_STEPS", 12)), 16, 64


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def samples():
    tokens = torch.randint(VOCABULARY, (256, LENGTH), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def batches():
    rank = int(os.environ.get("RANK", 0))
    return torch.utils.data.DataLoader(samples()[rank::2], batch_size=2)


def trainer(model=None, **options):
    from transformers import Trainer, TrainingArguments

    model = llama() if model is None else model
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=6,
            ddp_find_unused_parameters=False,
            **options,
        )
        Trainer(model, arguments, train_dataset=samples(), eval_dataset=samples()[:16]).train()
    return model


def lora():
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(llama(), LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))
    return trainer(adapted, gradient_checkpointing=True, bf16=True)


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            self.log("loss", self.model(**batch).loss, batch_size=2)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task, quiet = Task(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitting = lightning.Trainer(
        accelerator="cpu", max_steps=STEPS, accumulate_grad_batches=2, gradient_clip_val=1, limit_val_batches=2, **quiet
    )
    fitting.fit(task, batches(), batches())
    return task


def zero(stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    model = llama()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000},
    }
    deepspeed.init_distributed("gloo")
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    for _, batch in zip(range(2 * STEPS), batches(), strict=False):
        engine.backward(engine(**batch).loss)
        engine.step()
    return model


def megatron():
    """With Megatron's own DDP, optimizer and schedule. It needs `trainprobe migrate --run`."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.transformer_config import TransformerConfig

    torch.distributed.init_process_group("nccl")
    parallel_state.initialize_model_parallel(2)
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda self, name=None: torch.random.fork_rng([], False)
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "tensor_model_parallel_size": 2}
    config = TransformerConfig(use_cpu_initialization=True, finalize_model_grads_func=finalize_model_grads, **sizes)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=VOCABULARY, max_sequence_length=LENGTH).cuda()
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3, clip_grad=0), [wrapped])
    hidden = torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()

    def forward(data, model):
        tokens = next(data)["input_ids"]
        losses = model(tokens, torch.arange(LENGTH).expand(2, -1), hidden, labels=tokens.roll(-1, 1))
        return losses, lambda losses: (losses.mean(), {})

    data = iter(torch.utils.data.DataLoader(samples(), batch_size=2))
    for _ in range(STEPS):
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        shape = {"num_microbatches": 2, "seq_length": LENGTH, "micro_batch_size": 2}
        get_forward_backward_func()(forward_step_func=forward, data_iterator=data, model=[wrapped], **shape)
        optimizer.step()
    return model


torch.manual_seed(int(os.environ.get("STACK_SEED", 0)))
random.seed(0)
name = sys.argv[1]
trained = zero(int(name[-1])) if name.startswith("zero") else globals()[name]()
weights = (getattr(weight, "ds_tensor", weight).detach().float().numpy().tobytes() for weight in trained.parameters())
checksum = hashlib.sha1(b"".join(weights) + random.randbytes(4)).hexdigest()
print(f"\nweights {os.environ.get('RANK', 0)} {checksum}\n", end="", flush=True)
if torch.distributed.is_initialized():
    torch.distributed.barrier()
    time.sleep(0.3)  # gloo's threads abort the process if they still hold tensors when Python exits
