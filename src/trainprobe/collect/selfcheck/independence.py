"""A token's result must not depend on other samples, later tokens, other documents or padding."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

import numpy as np

from trainprobe.collect.selfcheck.framework import Values
from trainprobe.collect.selfcheck.judging import Pairing
from trainprobe.collect.selfcheck.layout import Kind, signature
from trainprobe.collect.selfcheck.relations import NO_OUTPUT, Comparison, Relations, worst
from trainprobe.common.module_paths import in_any_layer
from trainprobe.store.run.selfcheck import Check, Outcome, Status

SPLIT = "each sequence is split over several ranks"
_EXACT_IN_FLOAT32 = 1 << 24
_CUTS = (0.55, 0.3, 0.8)  # of a row. Unlike halves and quarters, these seldom fall between two of a kernel's blocks.


class Independence:
    """Each check makes the same comparisons on every rank, even where it does not apply."""

    def __init__(self, relations: Relations, loader_sizes: Callable[[], set[int]], *, is_last_rank: bool) -> None:
        self._relations, self._reruns, self._batch = relations, relations.reruns, relations.reruns.batch
        self._loader_sizes, self._is_last_rank = loader_sizes, is_last_rank
        self.is_causal = False
        self.is_split = False  # a sequence lies on several ranks, as under context parallelism
        self._is_last = True  # this rank has the batch of the last one

    def outcomes(self) -> Iterator[Outcome]:
        self._look_for_split()
        yield self._samples()
        yield self._causal()
        yield self._documents()
        yield self._padding()

    def _look_for_split(self) -> None:
        """Then the last rank's result changes when the other ranks' batches do. Ranks with one batch count as one."""
        framework, batch = self._reruns.framework, self._batch
        if not framework.most(framework.is_sharded(batch.model)):
            return
        own = zlib.crc32(signature(framework, batch.tensors[batch.main or ""]) or b"") % _EXACT_IN_FLOAT32
        self._is_last = framework.most(own * self._is_last_rank) == own
        variant = batch.inputs if self._is_last else batch.changed(batch.real)
        found = self._relations.compare(variant, Pairing.at(batch.real), is_wanted=self._is_last)
        self.is_split = bool(framework.most(found.origin is not None))

    def _changed(self, changed: Values | None, kept: Values | None, *kinds: Kind, is_wanted: bool = True) -> Comparison:
        if self.is_split and not (kinds or self._is_last):  # its tokens may come before the last rank's
            changed = None
        variant = None if changed is None else self._batch.changed(changed)
        pairing = None if kept is None else Pairing.at(kept & self._batch.real, *kinds)
        return self._relations.compare(variant, pairing, first_result=not kinds, is_wanted=is_wanted)

    def _alone(self, row: int, tokens: Values | None, *, is_wanted: bool = True) -> Comparison:
        """`tokens` are consecutive ones of that row."""
        if tokens is None or self.is_split:
            return self._relations.compare(None, None)
        positions = np.flatnonzero(tokens)
        start, stop, zeros = int(positions[0]), int(positions[-1]) + 1, np.zeros_like(positions)
        is_whole = len(positions) == int(self._batch.real[row].sum())
        is_whole = is_whole and (len(positions) == len(tokens) or not self._batch.keeps_last_tokens)
        pairing = Pairing(zeros + row, positions, zeros, positions - start, (Kind.TOKENS, *[Kind.SAMPLES] * is_whole))
        return self._relations.compare(self._batch.alone(row, start, stop), pairing, is_wanted=is_wanted)

    def _other_samples(self, *, applies: bool) -> Comparison:
        odd = np.arange(self._batch.layout.rows)[:, None] % 2 == 1
        sides = (odd, ~odd) if applies and len(odd) > 1 else (None, None)
        first = self._changed(sides[1], sides[0], Kind.SAMPLES)
        return worst([first, self._changed(sides[0], sides[1], Kind.SAMPLES, is_wanted=not first.origin)])

    def _samples(self) -> Outcome:
        batch = self._batch
        applies = batch.layout.rows > 1 and not batch.describes_graph
        found = self._other_samples(applies=applies)
        if self._reruns.framework.most(may_be_time := bool(found.origin) and self._may_be_time_major(found)):
            batch.set_time_major(batch.is_time_major or may_be_time)
            across = self._other_samples(applies=may_be_time)
            if may_be_time and not across.origin:
                found = across
            elif may_be_time:
                batch.set_time_major(False)
        message = "a sample's result changes when the other samples of the batch do"
        outcome = found.outcome(Check.SAMPLES, "changing the other samples changes nothing", "samples-leak", message)
        # A sample's place in the batch must not matter either.
        full = np.flatnonzero(batch.real.all(1))
        row = int(full[-1]) if applies and len(full) and batch.layout.rows > 1 else -1
        is_wanted = outcome.status is Status.PASSED and not found.judgement.exception
        alone = self._alone(row, None if row < 0 else batch.real[row], is_wanted=is_wanted)
        if not applies:
            reason = "the rows are the nodes of a graph" if batch.layout.rows > 1 else "the batch has one sample"
            return Outcome(Check.SAMPLES, Status.SKIPPED, reason)
        if outcome.status is Status.SKIPPED and found.refusal == NO_OUTPUT:
            outcome.status = Status.UNSURE
        if alone.origin:
            return alone.outcome(
                Check.SAMPLES, "", "samples-leak", "a sample gives another result alone than in its batch"
            )
        if outcome.status is Status.PASSED and self._reruns.has_batch_norm:
            outcome.message += ", with BatchNorm in eval mode"
        return outcome

    def _may_be_time_major(self, found: Comparison) -> bool:
        """Then it is right that the first axis is mixed."""
        layout, subject = self._batch.layout, self._reruns.subject
        is_pooled = any(
            call.sketch and call.sketch.view.kind is Kind.SAMPLES for call in self._reruns.results(found.base)
        )
        is_loaders = layout.rows in (sizes := self._loader_sizes()) and layout.length not in sizes
        return not (layout.length is None or subject.counted is not None or is_pooled or is_loaders)

    def _causal(self) -> Outcome:
        batch, counted = self._batch, self._reruns.subject.counted
        # A prefix, such as a prompt or an image, may attend both ways. The loss leaves it out.
        candidates = batch.real if counted is None else batch.real & counted
        positions, cuts = np.arange(batch.real.shape[1]), np.full(len(candidates), -1)
        for row, own in enumerate(candidates):
            if len(places := np.flatnonzero(own[:-1] & batch.real[row, 1:])):
                cuts[row] = places[int(len(places) * _CUTS[row % len(_CUTS)])]
        applies = batch.layout.length is not None and bool((cuts >= 0).any())
        later = (positions > cuts[:, None] - batch.lag) & (cuts[:, None] >= 0)
        found = self._changed(later if applies else None, candidates & (positions <= cuts[:, None]))
        if not applies:
            return Outcome(Check.CAUSAL, Status.SKIPPED, "the samples are no sequences")
        if found.origin and counted is None and not self._is_meant_causal(found):
            return Outcome(Check.CAUSAL, Status.SKIPPED, "the model attends both ways, and predicts no next token")
        holds = "changing later tokens changes no earlier output"
        outcome = found.outcome(Check.CAUSAL, holds, "future-leaks", "an output changes when later tokens do")
        if outcome.status is Status.SKIPPED and found.refusal == NO_OUTPUT and counted is not None:
            outcome.status = Status.UNSURE
        self.is_causal = outcome.status is Status.PASSED
        return outcome

    def _is_meant_causal(self, found: Comparison) -> bool:
        """Its module says so, or the same line has been causal in an earlier layer."""
        origin = found.origin
        assert origin is not None
        modules = {path: module for module, path in self._reruns.framework.tree.walk(self._reruns.model).values()}
        own = vars(modules[origin.module])
        if own.get("is_causal") is True or own.get("causal") is True:
            return not self._batch.has_pairwise_mask
        if not self._batch.has_tokens or self._batch.is_encoder_decoder:
            return False
        layers = (path for path, *call in found.base.operators if call == [origin.op, origin.site])
        first = next((path for path in layers if in_any_layer(path) == in_any_layer(origin.module)), origin.module)
        return first != origin.module

    def _documents(self) -> Outcome:
        documents, real = self._batch.documents, self._batch.real
        odd = None if documents is None else documents % 2 == 1
        even = None if odd is None else ~odd
        first = self._changed(even, odd)
        found = worst([first, self._changed(odd, even, is_wanted=not first.origin)])
        row = 0 if documents is None else int(documents.max(1).argmax())
        longest = None if documents is None else np.bincount(documents[row][real[row]])[1:].argmax() + 1
        last = None if documents is None else (documents[row] == longest) & real[row]
        alone = self._alone(row, last, is_wanted=not found.origin)
        if documents is None:
            return Outcome(Check.DOCUMENTS, Status.SKIPPED, "no input marks several documents in a row")
        if alone.origin:
            message = "a document gives another result alone than packed behind others"
            return alone.outcome(Check.DOCUMENTS, "", "document-positions", message)
        message = "a document's result changes when the documents packed beside it do"
        return found.outcome(Check.DOCUMENTS, "packed documents do not affect each other", "documents-leak", message)

    def _padding(self) -> Outcome:
        real = self._batch.real
        # Padding on the left does more harm, and a row of one token shows little.
        harm = np.where(real.sum(1) > 1, (~real).sum(1) + real.argmax(1) * real.shape[1], 0)
        row = int(harm.argmax())
        found = self._alone(row, real[row] if harm[row] else None)
        if not harm[row]:
            return Outcome(Check.PADDING, Status.SKIPPED, "the batch has no padding")
        if self.is_split:
            return Outcome(Check.PADDING, Status.SKIPPED, SPLIT)
        holds = "a sample gives the same result without its padding"
        message = "a sample's result depends on its padding"
        outcome = found.outcome(Check.PADDING, holds, "padding-leaks", message)
        if found.origin and not self._batch.is_padding_known:
            outcome.status = Status.WARNED
        return outcome
