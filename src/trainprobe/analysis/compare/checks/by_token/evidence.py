"""What a match needs beyond the absence of a fault: that enough tokens and modules were compared, sharply enough."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trainprobe.analysis.compare import thresholds as th
from trainprobe.analysis.compare.checks.by_token.causes import excess_evidence, finding_at
from trainprobe.analysis.compare.checks.by_token.rounding import Scan
from trainprobe.analysis.compare.checks.by_token.sequences import Pairing, Process
from trainprobe.analysis.compare.checks.by_token.table import Table, middle
from trainprobe.analysis.compare.origins import module_words
from trainprobe.common.module_paths import owner_of
from trainprobe.findings import Finding
from trainprobe.store.run import schema
from trainprobe.store.run.token_trace import KEY_VARIABLE, Cut

_IN_FLOAT32 = "Run the job in float32, where rounding hides far less, and record it again."
_WHOLE_BUDGET = {"--budget": str(schema.MAX_BUDGET)}


def _doubt(code: str, message: str, advice: str, run: int = 0, options: dict[str, str] | None = None) -> Finding:
    """With `options`, recording that run again with them would settle it."""
    return Finding("warning", code, message, advice, evidence={"record_with": {str(run): options}} if options else {})


def missing_passes(generating: list[Process], training: list[Process], pairing: Pairing) -> Iterator[Finding]:
    for process in dict.fromkeys([*generating, *training]):
        cuts, run = process.trace.cuts, process.run
        if Cut.FAILED in cuts:
            message = f"the tracing of tokens stopped on rank {process.rank}, with a `{cuts[Cut.FAILED]}`"
            yield _doubt("passes-unrecorded", message, "Record it with TRAINPROBE_DEBUG=1, and report the traceback.")
        if Cut.FULL in cuts:
            message = f"a step of rank {process.rank} has more tokens than its trace can hold"
            yield _doubt("passes-unrecorded", message, "Record the job with a smaller batch.")
        if Cut.BEAMS in cuts and process in generating:
            message = "the job generates by beam search, whose sequences cannot be followed"
            yield _doubt("nothing-comparable", message, "Record it with sampling or greedy decoding.")
        if Cut.STEPS in cuts and process in generating:
            message = "the generation went on for longer than it is traced by default"
            yield _doubt("passes-unrecorded", message, "Record it with --steps all.", run, {"--steps": "all"})
        if Cut.BUDGET in cuts and process in generating:
            message = "the later tokens were not compared, since their passes exceed the recording's budget"
            advice = f"Record the job with --budget {schema.MAX_BUDGET}, or with shorter completions."
            yield _doubt("passes-unrecorded", message, advice, run, _WHOLE_BUDGET)
        is_short = sum(pair.shared for pair in pairing.pairs) + pairing.after_update < pairing.drawn
        if Cut.LARGE in cuts and process in training and process not in generating and is_short:
            message = "the trainer's passes were not all traced: a job that does not generate needs --budget for that"
            yield _doubt(
                "passes-unrecorded", message, f"Record it with --budget {schema.MAX_BUDGET}.", run, _WHOLE_BUDGET
            )


def missing_tokens(generating: list[Process], training: list[Process], pairing: Pairing) -> Iterator[Finding]:
    shared, keys = (
        sum(pair.shared for pair in pairing.pairs),
        [{own.trace.key for own in side} - {""} for side in (generating, training)],
    )
    is_sample = any(Cut.SAMPLE in process.trace.cuts for process in generating)
    if any(Cut.BEAMS in process.trace.cuts for process in generating):
        return
    if not pairing.generated:
        message = "no decoder-only language model generates tokens in the recorded steps"
        advice = (
            "Record the steps in which the job generates. If another process does, record it too, and name both runs."
        )
        yield _doubt("nothing-comparable", message, advice)
    elif all(keys) and keys[0].isdisjoint(keys[1]):
        message = "generation and training were recorded with different keys for the hashes of their tokens"
        yield _doubt("nothing-comparable", message, f"Record both with the same secret in {KEY_VARIABLE}.")
    elif pairing.departing and not is_sample:
        first = pairing.departing[0]
        message = (
            f"in {len(pairing.departing)} of {len(pairing.generated)} sequences, the trainer has other tokens than "
            f"were generated, first after {first.shared} of the completion's"
        )
        yield _doubt(
            "tokens-differ", message, "Train on the generated token ids, and do not tokenise their text again."
        )
    elif pairing.after_update and (not shared or generating[0].run != training[0].run):
        message = f"{pairing.after_update:,} generated tokens are trained on only after an update of the weights"
        yield _doubt(
            "nothing-comparable", message, "Record a job that trains on each batch with the weights that generated it."
        )
    elif not shared or shared + pairing.after_update < th.COMPARED_TOKENS * pairing.drawn:
        message = (
            f"a training pass has only {shared:,} of the {pairing.drawn:,} generated tokens, after the same prompt"
        )
        advice = "Record the steps that train on them, and check that both sides add the same special tokens."
        yield _doubt("nothing-comparable", message, advice)


def weak_evidence(table: Table, scan: Scan) -> Iterator[Finding]:
    """For a table without a fault."""
    if (suspect := scan.suspect) is not None:
        module = table.columns[suspect.column].module
        message = (
            f"{module_words(table.path(module))} adds more error than rounding usually does, but not surely too much"
        )
        yield finding_at(
            table, "warning", "bound-too-wide", message, _IN_FLOAT32, module, **excess_evidence(table, suspect)
        )
    if scan.last_error > th.TOKEN_DRIFT * scan.rounding:
        message = f"the last layer's results differ by {scan.last_error:.1e}, though no module stands out"
        yield _doubt("drifted", message, _IN_FLOAT32)
    elif scan.is_flipped.mean() > 1 - th.COMPARED_TOKENS:
        message = f"rounding sends {scan.is_flipped.sum():,} of {len(scan.is_flipped):,} tokens to other experts"
        yield _doubt("near-tie", message, _IN_FLOAT32)
    elif middle(np.array(list(scan.allowed.values()))) > th.BLIND:
        yield _doubt("bound-too-wide", f"rounding in {scan.dtype} could hide a fault in most modules", _IN_FLOAT32)
    if len(table.columns) < th.COMPARED_MODULES * len({owner_of(name) for name in table.training.model.weights}):
        message = f"the two sides have only {len(table.columns)} points of the model in common"
        advice = "Turn compiling and graphs off on both sides. If their modules have other names, give --mapping."
        yield _doubt("nothing-comparable", message, advice)


def unseen_logprobs(tables: list[Table]) -> Iterator[Finding]:
    pairs = [pair for table in tables for pair in table.pairs]
    for name, side in (("sampler", tables[0].generation), ("trainer", tables[0].training)):
        if name == "sampler":
            is_unseen = sum(pair.generated.is_sampler_unseen for pair in pairs) > len(pairs) / 2 or not side.sees_calls
        else:
            is_tempered = (
                abs((middle(tables[0].draws["temperature"][tables[0].is_drawn]) or 1) - 1) > th.OTHER_TEMPERATURE
            )
            is_unseen = not any(np.isfinite(table.gaps).any() for table in tables) or (
                is_tempered and not side.sees_calls
            )
        if is_unseen:
            message = f"the modules agree, but the {name}'s log-probabilities were not seen"
            if side.sees_calls:
                advice = "Sample with `torch.multinomial`, and train a model that returns its logits."
                yield _doubt("logprobs-unseen", message, advice)
            else:
                yield _doubt(
                    "logprobs-unseen", message, "Record it with --level api.", side.process.run, {"--level": "api"}
                )
            return
