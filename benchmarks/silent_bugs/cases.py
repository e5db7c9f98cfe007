"""Silent training bugs from public reports, each rebuilt as a job that runs as `NAME.py good|bad`.

The group "traincheck" comes from OrderLab/TrainCheck-Evaluation-Workloads, and "trackers" from public issue trackers.
The jobs were chosen and written without running trainprobe on them. The faults' descriptions are model-labelled.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Case:
    name: str
    source: str
    group: Literal["traincheck", "trackers"]
    ranks: int  # more than one: start it with torchrun
    needs_stacks: bool  # runs with the Python of build/stacks
    fault: str

    @property
    def script(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.py")


CASES = [
    Case(
        "clip_on_first_rank_only",
        "deepspeedai/DeepSpeed#1801",
        "traincheck",
        2,
        False,
        "Gradient clipping skips the replicated LayerNorm and output layer on tensor-parallel rank 1, so the "
        "copies drift apart.",
    ),
    Case(
        "transfer_loses_data",
        "pytorch/pytorch#84803",
        "traincheck",
        2,
        False,
        "About 1% of the gradient transfers between ranks arrive as zeros, in the gradient all-reduce.",
    ),
    Case(
        "autocast_skips_primitive",
        "Lightning-AI/lightning-thunder#725",
        "traincheck",
        1,
        False,
        "The hidden layers call a primitive that autocast does not cover, so they run in float32 inside a "
        "bfloat16 region.",
    ),
    Case(
        "stages_frozen_too_late",
        "open-mmlab/mmpretrain#702",
        "traincheck",
        1,
        False,
        "The first stage is frozen only in train(), which the loop never calls, so the stage trains.",
    ),
    Case(
        "ddp_hooks_lost_in_move",
        "pytorch/pytorch#104336",
        "traincheck",
        2,
        False,
        "The model is converted and converted back after DDP wrapped it, which drops DDP's hooks; gradients "
        "are never averaged.",
    ),
    Case(
        "compiled_step_goes_stale",
        "pytorch/pytorch#115607",
        "traincheck",
        1,
        False,
        "After one iteration without gradients (the fourth), the optimizer's step updates nothing for the "
        "rest of the run.",
    ),
    Case(
        "spectral_norm_unprepared",
        "pytorch/pytorch#51800",
        "traincheck",
        1,
        False,
        "The evaluation before training uses spectral_norm's random vectors, so the hidden layers' outputs "
        "are far too large.",
    ),
    Case(
        "optimizer_holds_frozen_head",
        "discuss.pytorch.org/t/84911",
        "traincheck",
        1,
        False,
        "The optimizer holds only the head, and the head is frozen, so no parameter is ever updated.",
    ),
    Case(
        "zero_grad_missing",
        "stackoverflow.com/q/60335387",
        "traincheck",
        1,
        False,
        "The loop never calls zero_grad, so every step applies the sum of all gradients so far.",
    ),
    Case(
        "workers_share_numpy_seed",
        "stackoverflow.com/q/67180955",
        "traincheck",
        1,
        False,
        "The DataLoader's workers start from one NumPy state, so consecutive batches get the same random augmentation.",
    ),
    Case(
        "weights_initialised_repeatedly",
        "huggingface/transformers#17877",
        "traincheck",
        1,
        False,
        "Each c_proj weight is initialised again by every module that encloses it; this wastes time and "
        "leaves the distribution right.",
    ),
    Case(
        "generation_exceeds_limit",
        "huggingface/transformers#23723",
        "traincheck",
        1,
        False,
        "The evaluation's generation adds the untrimmed prompt's length to its token budget, so it returns "
        "more than max_new_tokens.",
    ),
    Case(
        "dropout_in_evaluation",
        "huggingface/transformers#33844",
        "traincheck",
        1,
        False,
        "Attention passes its dropout rate to the kernel in evaluation mode too, so validation results are random.",
    ),
    Case(
        "processor_keeps_first_sample",
        "huggingface/transformers#34204",
        "traincheck",
        1,
        False,
        "The processor nests a flat list of images as one sample's, so each batch of 8 shrinks to its first sample.",
    ),
    Case(
        "forward_bypasses_ddp",
        "x.com/jxmnop/status/1778520637193240892",
        "traincheck",
        2,
        False,
        "The loss calls the module inside the DDP wrapper, so gradients are never averaged and the ranks drift apart.",
    ),
    Case(
        "mean_of_micro_batch_means",
        "meta-pytorch/torchtune#1875",
        "trackers",
        1,
        False,
        "Gradient accumulation averages the micro-batches' mean losses, so tokens in short micro-batches weigh more.",
    ),
    Case(
        "labels_shifted_twice",
        "huggingface/transformers#37830",
        "trackers",
        1,
        False,
        "The model's forward shifts the labels and its loss function shifts them again, so it learns the "
        "token after next.",
    ),
    Case(
        "end_token_masked_as_padding",
        "huggingface/trl#976",
        "trackers",
        1,
        False,
        "The padding token is the end token, so the collator masks every end token and the model never learns to stop.",
    ),
    Case(
        "schedule_stepped_per_process",
        "huggingface/diffusers#3954",
        "trackers",
        2,
        False,
        "Accelerate steps the scheduler once per process, so the cosine schedule reaches zero halfway and climbs back.",
    ),
    Case(
        "resume_drops_moments",
        "KempnerInstitute/KempnerForge#115",
        "trackers",
        1,
        False,
        "The resume halfway loads into a new optimizer's empty state dict, so Adam's moments and step count "
        "restart from zero.",
    ),
    Case(
        "clip_before_unscale",
        "Lightning-AI/pytorch-lightning#9599",
        "trackers",
        1,
        False,
        "Gradients are clipped while still multiplied by the loss scale, so the optimizer gets them about "
        "65536 times too small.",
    ),
    Case(
        "rotary_angles_in_bfloat16",
        "huggingface/transformers#29285",
        "trackers",
        1,
        False,
        "Autocast runs the rotary embedding's position product in bfloat16, so positions above 256 collide.",
    ),
    Case(
        "checkpointing_starves_adapters",
        "huggingface/transformers#26221",
        "trackers",
        1,
        True,
        "Reentrant checkpointing behind frozen embeddings gives the LoRA adapters no gradient; only the "
        "classifier trains.",
    ),
    Case(
        "average_overwrites_its_decay",
        "huggingface/diffusers#1864",
        "trackers",
        1,
        False,
        "The weight average stores one minus its decay as the next step's limit, so the decay sticks at 0.5 "
        "and never nears 0.9999.",
    ),
    Case(
        "balance_loss_left_out",
        "NVIDIA-NeMo/Automodel#1408",
        "trackers",
        1,
        False,
        "The router discards the result of the function that attaches its balance loss, so that loss gives no "
        "gradient.",
    ),
    Case(
        "same_order_every_epoch",
        "pytorch/pytorch#31771",
        "trackers",
        2,
        False,
        "The loop never calls the sampler's set_epoch, so every epoch has the same batches in the same order.",
    ),
    Case(
        "fused_loss_reads_one_weight",
        "linkedin/Liger-Kernel#968",
        "trackers",
        1,
        False,
        "The fused loss's backward scales every token by the first token's upstream gradient, so per-token "
        "weights are ignored.",
    ),
    Case(
        "temperature_left_out_of_scores",
        "huggingface/trl#3029",
        "trackers",
        1,
        False,
        "Completions are sampled at temperature 0.9 but scored at 1, so the policy gradient is for another "
        "distribution.",
    ),
    Case(
        "recompute_draws_new_dropout",
        "allenai/OLMo-core#828",
        "trackers",
        1,
        False,
        "Checkpointing does not keep the random state, so backward uses other dropout masks than the forward pass did.",
    ),
    Case(
        "attention_sees_future",
        "huggingface/transformers#48748",
        "trackers",
        1,
        False,
        "Attention passes its own mask and so turns off is_causal, with no causal mask merged in; tokens see "
        "their successors.",
    ),
]

# TrainCheck's bugs that have no job of their own.
LEFT_OUT = {
    "baichuan-inc/Baichuan2#86": (
        "Data lost on a faulty link between GPUs, which needs that hardware. TrainCheck covers it with the "
        "injected fault of pytorch/pytorch#84803, which is transfer_loses_data here."
    ),
    "pytorch/pytorch#96600": (
        "Data lost on a faulty link between GPUs, which needs that hardware. TrainCheck covers it with the "
        "injected fault of pytorch/pytorch#84803, which is transfer_loses_data here."
    ),
    "deepspeedai/DeepSpeed#5794": (
        "An inference job on GPUs hangs when the ranks give all_to_all different sizes. Over gloo the same "
        "mismatch ends the job with an error, so it is not silent on a CPU."
    ),
}
