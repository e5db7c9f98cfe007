"""A place where two runs part, and its wording as a finding."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from trainprobe.analysis.compare.distance import factor_text
from trainprobe.analysis.compare.error_model.side import Side
from trainprobe.findings import Finding, Severity
from trainprobe.store.run.schema import Kind, Phase
from trainprobe.store.steps.step import Step


class Cause(enum.Enum):
    """Each value is the finding's code."""

    RESULT = "wrong-result"
    NAN = "non-finite"
    ARGUMENT = "argument-differs"
    SETTING = "setting-differs"
    MODE = "mode-differs"
    DTYPE = "lower-precision"
    CODE = "code-differs"
    MISSING = "call-missing"
    WEIGHT = "weight-differs"
    INPUT = "input-differs"
    STATISTIC = "statistic-differs"
    SAVED = "saved-tensor-differs"
    RECOMPUTE = "recomputation-differs"
    GRADIENT = "gradient-missing"
    UPDATE = "update-differs"
    NO_UPDATE = "update-missing"
    DIRECTION = "gradient-term-differs"
    STATE = "state-differs"
    AVERAGE = "average-differs"
    TIED = "tying-differs"
    EXCHANGE = "collective-differs"
    COMPILED = "miscompiled"
    BITS = "bits-differ"
    UNRESTORED = "not-restored"
    # Between a leader and its follower.
    CHOICE = "choice-differs"
    DISTRIBUTION = "distribution-differs"
    # Between two layouts.
    BOUNDARY = "module-differs"
    UNSUMMED = "sum-missing"
    REDUCTION = "gradient-differs"
    FACTOR = "gradients-scaled"
    LOSS_WEIGHT = "loss-weight-differs"
    # Between the ranks of one run.
    REPLICA = "replicas-differ"
    CORRUPT = "rank-corrupt"
    # After these the runs differ with no call at fault.
    RANDOM = "random-draw-differs"
    TIE = "near-tie"
    MASKED_ROW = "masked-row"
    RESUMED = "resumed"


_WORDING = {
    Cause.RESULT: (
        "{op} returns a result that its inputs and rounding do not explain",
        "Run this call alone on both devices, with the same inputs.",
    ),
    Cause.NAN: (
        "{op} returns NaN or infinite values that the benchmark does not have",
        "Check this call's inputs for values that its dtype or kernel cannot take.",
    ),
    Cause.ARGUMENT: (
        "{op} is called with different arguments",
        "Make the arguments the same, then record again.",
    ),
    Cause.SETTING: ("{module} has different settings", "Make the settings the same, then record again."),
    Cause.MODE: (
        "{op} is in train mode in one run, and in eval mode in the other",
        "Call `train()`, or `eval()`, in both runs.",
    ),
    Cause.DTYPE: (
        "{op} computes in a lower precision than in the benchmark",
        "Remove the cast, or turn autocast off around this call.",
    ),
    Cause.CODE: (
        "the runs execute different code, starting at {op}, and the results differ",
        "Compare the two versions of this code.",
    ),
    Cause.MISSING: (
        "the benchmark calls {op} here, and the target does not",
        "Check why the target skips this call.",
    ),
    Cause.WEIGHT: (
        "{tensor} differs before its first use",
        "Check how it is loaded. If it is initialised randomly, record both runs with `--deterministic`.",
    ),
    Cause.INPUT: (
        "the batch differs ({tensor})",
        "Check the data, its order and its preparation; --deterministic seeds the shuffling.",
    ),
    Cause.STATISTIC: (
        "the running statistic `{tensor}` is updated differently",
        "Compare this module's momentum, mode and inputs; `MS_JIT=0` shows the calls inside a graph.",
    ),
    Cause.CHOICE: (
        "{op} chooses differently from the benchmark, and not between nearly equal values",
        "Run this call alone on both devices, with the same inputs.",
    ),
    Cause.DISTRIBUTION: (
        "{op} draws from another distribution than the benchmark",
        "Compare its arguments; if they agree, test this device's random kernel.",
    ),
    Cause.SAVED: ("the tensor saved as {tensor} differs", "Check the code that creates it outside PyTorch."),
    Cause.RECOMPUTE: (
        "{op} gives a different result when it is recomputed for the backward pass",
        "Restore the random state and the autocast settings before recomputing (preserve_rng_state=True).",
    ),
    Cause.GRADIENT: (
        "at {op}, a gradient flows in only one of the runs",
        "Look for a `detach()`, a `no_grad` block or a frozen parameter.",
    ),
    Cause.UPDATE: (
        "{op} changes {tensor} differently, although the gradient and the optimizer state agree",
        "Compare the two optimizers: class, settings and step count.",
    ),
    Cause.NO_UPDATE: (
        "a parameter gets an update in only one of the runs",
        "Check which parameters each optimizer was given.",
    ),
    Cause.DIRECTION: (
        "the backward pass of {op} returns a different gradient for the normalisation's input",
        "Check that the backward pass subtracts the mean of gradient times normalised input.",
    ),
    Cause.STATE: (
        "the optimizer's state for {tensor} differs",
        "Check how the state is created, saved and loaded; `load_state_dict()` casts it to the weights' dtype.",
    ),
    Cause.AVERAGE: (
        "the moving average of {tensor} is updated differently",
        "Check its decay and its sign; the training is not affected, but the saved average is.",
    ),
    Cause.TIED: (
        "two weights are tied in only one of the runs",
        "Tie them again after `to_empty()`, loading or casting, and before the optimizer is built.",
    ),
    Cause.EXCHANGE: (
        "{op} returns a result that the recorded ranks' inputs do not explain",
        "Check the reduction, the group and any gradient compression; record every rank of the group.",
    ),
    Cause.COMPILED: (
        "{op} in {module} is compiled wrongly",
        "Keep this code out of the graph with `torch.compiler.disable`, and report it with the reproducer.",
    ),
    # `checks/exact.py` and `restoring.py` have fuller words for these two.
    Cause.BITS: ("the bits first differ at {op}", ""),
    Cause.UNRESTORED: ("the resumed run does not restore everything", ""),
    Cause.BOUNDARY: (
        "{op} gives a result that its inputs and rounding do not explain",
        "Check this module's collectives and its shards' offsets; if only one rank is wrong, check its device.",
    ),
    Cause.UNSUMMED: (
        "{op} leaves each rank with one term of a sum",
        "Add the all-reduce, or the reduce-scatter, over the ranks that share this module.",
    ),
    Cause.REDUCTION: (
        "the gradient of {tensor} differs when the optimizer receives it",
        "Check how this gradient is reduced: over which ranks, how often, and by sum or by mean.",
    ),
    Cause.FACTOR: (
        "the gradients that the optimizer receives are scaled by a factor",
        "Check for a sum in place of a mean, and that clipping uses the norm over all ranks.",
    ),
    Cause.LOSS_WEIGHT: (
        "ranks or micro-batches are weighted unequally in the gradient",
        "Divide each summed loss by the whole step's number of tokens, not by its own.",
    ),
    Cause.REPLICA: (
        "{tensor} differs between ranks that should have the same values",
        "Check that the ranks start from the same weights and reduce every gradient; if they do, suspect the device.",
    ),
    Cause.CORRUPT: (
        "{op} gives ranks different results from the same inputs",
        "This is a sign of silent data corruption. Run the job with that rank on another device.",
    ),
    Cause.RANDOM: (
        "{op} drew different random numbers, so later results are not comparable",
        "Let the target follow the benchmark, or record both with `--no-dropout --deterministic`.",
    ),
    Cause.RESUMED: (
        "the runs start from different points of the training",
        "Resume both runs from one checkpoint, and record them again.",
    ),
    Cause.MASKED_ROW: (
        "{op} is given fully masked rows, which MindSpore's CPU kernel sets to zero and other kernels do not",
        "Later results are not comparable. Leave one element of each row unmasked, or set these rows to zero after the "
        "softmax in both runs.",
    ),
    Cause.TIE: (
        "{op} chose differently between nearly equal values, so later results are not comparable",
        "Let the target follow the benchmark, so that it takes the same choices.",
    ),
}


def module_words(path: str) -> str:
    return f"the module `{path}`" if path else "the model"


class Site(NamedTuple):
    """Where a call was made."""

    module: str
    op: str
    file: str
    line: int
    source: str

    @classmethod
    def of(cls, step: Step, call: int) -> Site:
        calls = step.calls
        return cls(calls.module[call], calls.op[call], calls.file[call], calls.line[call], calls.source[call])


@dataclasses.dataclass
class Origin:
    cause: Cause
    phase: str
    module: str
    op: str
    file: str
    line: int
    source: str
    call: int  # in the target, or in the benchmark if `in_benchmark`
    in_benchmark: bool = False
    step: int = 0
    rank: int = 0
    position: int = 0  # how far the target had come
    is_downstream: bool = False  # an earlier stage of a pipeline had already sent this rank an error
    is_handed_over: bool = False  # its tensor came from another stage, in a way that was not recorded
    error: float = 0.0
    inherited: float = 0.0
    expected: float = 0.0
    tensor: str = ""
    tensors: tuple[int, int] | None = None  # the pair that showed it
    follows_from_any_error: bool = False  # such as a tie: no news once the runs have parted
    factor: float | None = None  # by which the whole tensor is off
    is_constant: bool = False  # the argument that differs is a setting, and was taken from no tensor
    pattern: str = ""  # in a follower, faults on one line are the same only in the same part of a layer
    details: list[str] = dataclasses.field(default_factory=list)
    evidence: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def at(cls, cause: Cause, side: Side, call: int, *details: str, phase: str | None = None) -> Origin:
        calls = side.calls
        if phase is None:
            is_backward = calls.phase[call] == Phase.RECOMPUTE or calls.kind[call] == Kind.LOSS
            phase = Phase.BACKWARD if is_backward else calls.phase[call]
        return cls(cause, phase, *Site.of(side.step, call), call, side.is_benchmark, details=list(details))

    @property
    def is_fault(self) -> bool:
        return self.cause not in (Cause.RANDOM, Cause.TIE, Cause.MASKED_ROW, Cause.RESUMED)

    @property
    def identity(self) -> Hashable:
        """The same line in another layer, step or rank is the same fault; a wrong mode is one fault anywhere."""
        return (
            self.cause
            if self.cause is Cause.MODE
            else (self.cause, self.phase, self.op, self.file, self.line, self.pattern)
        )

    @property
    def order(self) -> tuple[int, bool, int, int]:
        return self.step, self.is_downstream, self.position, self.rank

    def summary(self) -> dict[str, Any]:
        """The `origin` object of the JSON contract. An error that has no size, such as a NaN, is null."""
        place = {name: getattr(self, name) for name in ("phase", "step", "rank", "module", "op", "file", "line")}
        sizes = {name: getattr(self, name) for name in ("error", "inherited")}
        return place | {name: size if math.isfinite(size) else None for name, size in sizes.items()}

    def finding(self, severity: Severity) -> Finding:
        template, advice = _WORDING[self.cause]
        follows_forward = self.cause in (Cause.RESULT, Cause.NAN) and self.phase == Phase.BACKWARD
        op = f"the backward pass of `{self.op}`" if follows_forward else f"`{self.op}`"
        message = template.format(op=op, tensor=self.tensor or "a tensor", module=module_words(self.module))
        if follows_forward and self.tensor:
            message += f" (gradient for `{self.tensor}`)"
        if self.details:
            message += f": {self.details[0]}"
        if self.factor is not None:
            message += f"; the target's value is {factor_text(self.factor)} times the benchmark's"
        if others := self.evidence.get("modules", [])[1:]:
            more = f" and {len(others) - 1} more" if len(others) > 1 else ""
            message += f"; the same holds in {module_words(others[0])}{more}"
        evidence = {
            "phase": self.phase,
            "source": self.source,
            "error": self.error,
            "inherited": self.inherited,
            "expected": self.expected,
            "details": self.details,
            **({} if self.factor is None else {"factor": self.factor}),
            **self.evidence,
        }
        place = self.rank, self.step, self.module, self.op, self.file, self.line
        return Finding(severity, self.cause.value, message, advice, *place, evidence)
