"""Decides which forward passes of a language model are traced token by token, on whichever thread they run."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn import Module

from trainprobe.collect.backends.pytorch import internals
from trainprobe.collect.backends.pytorch.hooks.modes import FunctionMode
from trainprobe.collect.backends.pytorch.record.by_token import logits as heads
from trainprobe.collect.backends.pytorch.record.by_token.batches import Batch
from trainprobe.collect.backends.pytorch.record.by_token.models import Outline, describe_model
from trainprobe.collect.backends.pytorch.record.by_token.passes import TracedPass, is_values
from trainprobe.collect.events import Job
from trainprobe.collect.hooks import Run
from trainprobe.collect.record.sequences import Link, Sequence, Sequences, key_of, secret_key
from trainprobe.store.folder import Folder
from trainprobe.store.run.token_trace import Cut, Header, Trace, write_part

T = TypeVar("T")
# The trace's size is counted in cells: one for each token in each module. A cell takes about 40 bytes.
_SMALL_CELLS, _SMALL_WEIGHTS = 1 << 15, 1 << 21  # up to these, a step on the host is traced in any job
_GENERATED_CELLS = 1 << 21  # for the sequences that one step generates
_MOST_CELLS = 1 << 24
_LEAST_SEQUENCES = 4
_EXPECTED_TOKENS = 256  # of a completion
_PASSES_IN_A_FILE = 256
_FURTHER_PASSES = 2048  # of an engine, after the chosen steps
_WARM_UP_PASSES = 16  # that it may run before it first decodes


@dataclasses.dataclass
class _ModelState:
    identity: int
    sequences: Sequences
    unread: Batch | None = None  # the last pass without gradients, if nothing spoke for its being a generation's first
    sampling: heads.Sampling | None = None  # from the last pass's logits
    undrawn: dict[Sequence, heads.Sampling] = dataclasses.field(default_factory=dict)  # from earlier ones too
    generates: bool = False
    described: tuple[int, bool, int] | None = None  # the root, the kind of pass and the step of `description`
    description: int = -1


class _Thread(threading.local):
    depth = 0
    traced: TracedPass | None = None  # until its logits have been seen
    links: list[Link]
    state: _ModelState | None = None
    scoring: heads.Scoring | None = None
    mode: FunctionMode | None = None


class TokenTracer:
    """With `traces_all`, a job that does not generate is traced whatever its size."""

    def __init__(self, job: Job, path_of: Callable[[Module], str], *, traces_all: bool) -> None:
        self._job, self._path_of, self._traces_all = job, path_of, traces_all
        self._lock, self._here = threading.RLock(), _Thread()
        self._part, self._parts, self._descriptions, self._noted = Trace(), 0, 0, 0
        self._root = b""
        self._numbers = itertools.count()
        self._outlines: weakref.WeakKeyDictionary[Module, Outline | None] = weakref.WeakKeyDictionary()
        self._states: dict[int, _ModelState] = {}
        self._drawn: set[int] = set()  # the hashes of the traced draws
        self._prompts: set[int] = set()
        self._padding: set[int] = set()
        self._cells = self._promised = self._sequences = 0  # in this step
        self._is_sample = self._has_seen_cache = False
        self._further = 0  # the steps since the last chosen one
        self.goes_on = False  # it wants the passes of steps that are not chosen
        self._is_on = True

    def _guarded(self, method: Callable[..., T], *args: Any) -> T | None:
        """An error ends the trace, and neither the job nor the rest of the recording."""
        if not self._is_on:
            return None
        with self._lock, _unseen():
            try:
                return method(*args)
            except Exception as error:
                self._is_on, self._part.cuts[Cut.FAILED] = False, type(error).__name__
                if os.environ.get("TRAINPROBE_DEBUG"):
                    sys.excepthook(type(error), error, error.__traceback__)
                return None

    def around_module(self, module: Module, args: Any, kwargs: Any, run: Run, *, sees_calls: bool | None) -> Any:
        """`sees_calls` says whether `around_operator` is called on this thread. With None, no recorder is at work."""
        here = self._here
        if here.depth and here.traced is None:
            return run()
        if is_outermost := not here.depth:
            if here.mode is not None:
                here.mode.place(False)
            self._guarded(self._begin, module, args, kwargs, torch.is_grad_enabled(), sees_calls)
        if (traced := here.traced) is not None:
            self._guarded(traced.entered, module, args, kwargs)
        here.depth += 1
        try:
            result = run()
        except BaseException:
            here.traced = None
            raise
        finally:
            here.depth -= 1
        if traced is not None and here.traced is traced:
            self._guarded(traced.left, module, args, kwargs, result)
            if is_outermost:
                self._guarded(self._returned, traced, result)
        if is_outermost and sees_calls is None and self._is_on and here.state and not torch.is_grad_enabled():
            here.mode = here.mode or FunctionMode(self._operator_called)
            here.mode.place(True)
        return result

    def _operator_called(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.around_operator(function, args, kwargs, lambda: function(*args, **kwargs))

    @property
    def is_watching(self) -> bool:
        return self._here.state is not None

    def around_operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run) -> Any:
        here, name = self._here, getattr(function, "__name__", "")
        if here.depth:
            result = run()
            if here.traced is not None and type(result) is torch.Tensor and result.dim() > 1:
                here.traced.computed(result.dtype)
            elif here.traced is not None and name == "topk" and args and is_values(args[0]):
                self._guarded(here.traced.chose, result[1], args[0])
            return result
        if name not in heads.WATCHED or not internals.can_observe():
            return run()
        args = args or tuple(kwargs.values())
        if here.scoring is not None and self._guarded(here.scoring.call_begins, name, args):
            here.scoring = None
        result = run()
        if here.state is not None and here.state.sampling is not None:
            self._guarded(here.state.sampling.call_ended, name, args, result)
        return result

    @property
    def has_generated(self) -> bool:
        return self._is_on and any(state.generates for state in self._states.values())

    def skipped(self, model: Module) -> None:
        """A pass without gradients goes unseen."""
        outline = self._outlines.get(model)
        if outline and outline.table in self._states and self._states[outline.table].generates:
            self._part.cuts[Cut.BUDGET] = ""
        self.let_go()
        if (outline := self._outlines.get(model)) and (state := self._states.get(outline.table)):
            state.sequences.forget()
            state.unread = state.sampling = None

    def let_go(self) -> None:
        """Of the last pass's logits."""
        here = self._here
        if not here.depth:
            self._guarded(self._finish_pass)
            here.scoring = here.state = here.traced = None
            if here.mode is not None:
                here.mode.place(False)

    def _finish_pass(self) -> None:
        traced, self._here.traced = self._here.traced, None
        if traced is not None:
            self._part.passes.append(traced.finish())

    def _begin(self, model: Module, args: Any, kwargs: Any, has_gradients: bool, sees_calls: bool | None) -> None:
        here = self._here
        if (batch := Batch.of(model, args, kwargs)) is None:
            return  # it may be the head of the last pass
        self.let_go()
        if model not in self._outlines:
            self._outlines[model] = Outline.of(model)
        if (outline := self._outlines[model]) is None:
            return
        cells = batch.tokens.numel() * len(outline.paths)
        is_small = batch.tokens.is_cpu and self._cells + cells <= _SMALL_CELLS and outline.weights <= _SMALL_WEIGHTS
        traces_all = is_small or self._traces_all
        self._note_draws()
        if has_gradients and not (traces_all or self._drawn):
            self._part.cuts[Cut.LARGE] = ""
            return
        state = self._state_of(outline)
        if has_gradients:
            links = [state.sequences.whole(own) for own in batch.segments(self._padding, may_continue=False)]
            for link in links:
                link.sequence.is_traced = traces_all or self._is_generated(link)
        else:
            links = self._link(state, batch, outline, traces_all)
        here.state, here.links = state, links
        chosen = [link for link in links if link.sequence.is_traced]
        self._cells += sum(len(link.segment.tokens) for link in chosen) * len(outline.paths)
        if chosen and self._cells > _MOST_CELLS:
            self._part.cuts[Cut.FULL] = ""
        elif chosen:
            step = self._job.step if self._job.is_training else 0
            description = self._describe(model, state, has_gradients, any(link.is_decoded for link in links))
            header = Header(description, step, time.time(), has_gradients, [], [], {})
            header.sees_calls = not has_gradients if sees_calls is None else sees_calls
            here.traced = TracedPass(batch, outline, chosen, header)

    def _state_of(self, outline: Outline) -> _ModelState:
        if outline.table not in self._states:
            self._root = self._root or secret_key()
            self._states[outline.table] = _ModelState(len(self._states), Sequences(self._root, self._numbers))
        return self._states[outline.table]

    def _note_draws(self) -> None:
        self._drawn.update(int(draw["next"][0]) for draw in self._part.draws[self._noted :])
        self._noted = len(self._part.draws)

    def _is_generated(self, link: Link) -> bool:
        """While all sequences are traced, a prompt is enough: the trainer may have other tokens after it."""
        keys = set(map(key_of, link.sequence.states))
        return not (keys.isdisjoint(self._drawn) and (self._is_sample or keys.isdisjoint(self._prompts)))

    def _link(self, state: _ModelState, batch: Batch, outline: Outline, traces_all: bool) -> list[Link]:
        """For a pass without gradients: a generation's, a scoring of generated tokens, or an evaluation."""
        if (last := state.sampling) is not None and last.is_beam_search:
            self._part.cuts[Cut.BEAMS] = ""
            state.sequences.forget()
        elif last is not None:
            state.undrawn |= dict.fromkeys(last.undrawn(), last)
        unread, state.unread, state.sampling = state.unread, None, None
        self._has_seen_cache |= batch.has_cache
        is_likely = batch.has_cache or state.generates or batch.tokens.shape[1] == 1
        is_longer = unread is not None and batch.tokens.shape == (len(unread.tokens), unread.tokens.shape[1] + 1)
        if not (is_likely or is_longer or traces_all or self._drawn):
            state.unread, self._part.cuts[Cut.LARGE] = batch.copy(), ""
            return []
        links = []
        for own in filter(None, (unread, batch)):
            self._padding |= own.padding()
            segments = own.segments((), may_continue=True)
            links = state.sequences.link(segments, len(own.tokens), own.cache, may_be_joined=own.may_be_joined)
        for link in (link for link in links if link.is_decoded):
            state.generates = True
            if link.sequence.is_traced:
                self._prompts.add(key_of(link.sequence.states[link.first - 1]))
            if (sampling := state.undrawn.pop(link.sequence, None)) is not None:
                sampling.continued(link)
        undecided = [link for link in links if link.sequence.is_traced is None]
        for link in undecided:
            if traces_all or (not link.is_decoded and self._is_generated(link)):
                link.sequence.is_traced = True
        if batch.has_cache or state.generates:
            self._choose([link for link in undecided if link.sequence.is_traced is None], len(outline.paths))
        return links

    def _choose(self, links: list[Link], modules: int) -> None:
        """As many of a generation's sequences as there is room for, evenly spread over the batch."""
        if not links:
            return
        each = (max(len(link.sequence.states) for link in links) + _EXPECTED_TOKENS) * modules
        count = min(len(links), max((_GENERATED_CELLS - self._promised) // each, _LEAST_SEQUENCES - self._sequences, 0))
        chosen = {n * len(links) // count for n in range(count)}
        self._promised, self._sequences = self._promised + count * each, self._sequences + count
        for number, link in enumerate(links):
            link.sequence.is_traced = number in chosen
        if count < len(links):
            self._is_sample, self._part.cuts[Cut.SAMPLE] = True, ""

    def _describe(self, model: Module, state: _ModelState, has_gradients: bool, is_decoding: bool) -> int:
        """Weights are read again wherever they may have been updated or loaded."""
        now = id(model), has_gradients, self._job.step if self._job.is_training else 0
        if now != state.described or not (has_gradients or is_decoding):
            self._part.models.append(describe_model(model, state.identity, self._path_of(model)))
            state.described, state.description = now, self._descriptions
            self._descriptions += 1
        return state.description

    def _returned(self, traced: TracedPass, result: Any) -> None:
        """A pass without logits stays open, since the script may call the head itself."""
        here, logits = self._here, heads.find_logits(result, traced.outline.vocabulary)
        if logits is None:
            heads.take_fused_result(traced, result)
            return
        traced.computed(logits.dtype)
        ends = {link.segment.places[-1]: link.sequence for link in here.links}
        rows = heads.logit_rows(logits, traced.batch, list(ends))
        if not rows:
            return
        logits = logits.detach().reshape(-1, logits.shape[-1])
        own = [rows.get(place, -1) for place in traced.places]
        traced.take_logits(logits, own)
        here.scoring = heads.Scoring(traced, logits, own)
        if not traced.header.has_gradients and here.state is not None:
            height, width = traced.batch.tokens.shape
            if traced.batch.logit_places is not None:
                drawn = list(rows)
            else:
                drawn = list(ends) if height == 1 else [max(row) for row in _by_row(ends, width, height)]
            lasts = [(rows[place], ends.get(place)) for place in drawn if place in rows]
            here.state.sampling = heads.Sampling(logits, lasts, self._part.draws)
        self._finish_pass()

    def step_ended(self, folder: Folder | None, *, is_next_chosen: bool) -> None:
        """In a job that does not train, each pass is a step. Its generation is followed beyond the chosen ones."""
        self.let_go()
        with self._lock:
            if self._job.is_training:
                self._cells = self._promised = self._sequences = 0
                self._outlines.clear()
                for state in self._states.values():
                    state.undrawn.clear()
            self._further = 0 if is_next_chosen else self._further + 1
            may_generate = self._has_seen_cache and self._further <= _WARM_UP_PASSES
            self.goes_on = not self._job.is_training and (self.has_generated or may_generate)
            if self.goes_on and self._further > _FURTHER_PASSES:
                self.goes_on, self._part.cuts[Cut.STEPS] = False, ""
            if not self.goes_on or len(self._part.passes) >= _PASSES_IN_A_FILE:
                self.write(folder)

    def write(self, folder: Folder | None) -> None:
        self.let_go()
        with self._lock:
            part = self._part
            if folder is None or not (part.passes or part.draws or part.cuts):
                return
            self._note_draws()
            part.key = hashlib.blake2b(self._root, digest_size=8, person=b"name").hexdigest() if self._root else ""
            write_part(folder, self._parts, part)
            self._parts, self._noted = self._parts + 1, 0
            for held in (part.passes, part.draws, part.models, part.cuts):
                held.clear()

    def close(self) -> None:
        self._is_on = self.goes_on = False
        self.let_go()
        self._states, self._here.scoring, self._here.state, self._here.traced = {}, None, None, None


def _by_row(ends: dict[int, Any], width: int, height: int) -> list[list[int]]:
    """The last tokens of the sequences in each row. A row that has none gives its last column."""
    return [[end for end in ends if end // width == row] or [row * width + width - 1] for row in range(height)]


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with internals.without_function_modes(), internals.undisturbed(), internals.without_autocast(), torch.no_grad():
        yield
