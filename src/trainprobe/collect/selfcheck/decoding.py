"""Decoding with a cache must give what one full pass gives."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainprobe.collect.selfcheck.batch import Inputs
from trainprobe.collect.selfcheck.framework import Refused
from trainprobe.collect.selfcheck.judging import Judgement, Pairing
from trainprobe.collect.selfcheck.layout import Layout
from trainprobe.collect.selfcheck.relations import Comparison, Relations, worst
from trainprobe.collect.selfcheck.trace import Trace
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_CACHE = re.compile(
    r"past(_key_values?|_kvs?|_states?)?|(kv_?)?caches?|cache_params|kvs?|(hidden_)?state|states|hidden"
)
_OFFSET = re.compile(r"(start_|cache_|pos_|position_)?(pos|offset)|start|past_len(gth)?")
_POSITIONS = re.compile("position_ids|positions|input_pos|cache_position")
_DECODED = 3  # tokens. They are the row's last, so that the cache is as long as it can be.
_HOLDS = "decoding with a cache gives the result of one full pass"


def check_decoding(relations: Relations, *, is_causal: bool) -> Outcome:
    reruns, batch = relations.reruns, relations.reruns.batch
    with reruns.together():
        decoder = _Decoder(relations) if batch.has_tokens else None
        if decoder is None or decoder.cache is None:
            return Outcome(Check.DECODING, Status.SKIPPED, "the model takes no cache")
        if not is_causal or decoder.length <= _DECODED + 1:
            return Outcome(Check.DECODING, Status.SKIPPED, "the model is not known to be causal")
        found = decoder.compare()
        if relations.follows_limited_experts(found):
            return Outcome(Check.DECODING, Status.SKIPPED, "the experts take only so many tokens of a full pass")
        message = "decoding with a cache gives another result than one full pass"
        outcome = found.outcome(Check.DECODING, _HOLDS, "decoding-differs", message)
        if (found.origin or found.refusal) and decoder.positions and not decoder.gives_positions:
            decoder.gives_positions = True
            if not ((given := decoder.compare()).origin or given.refusal):
                # transformers' convention is that the positions may be left out.
                if found.refusal or decoder.cache != "past_key_values":
                    return given.outcome(Check.DECODING, f"{_HOLDS}, if it is given `{decoder.positions[0]}`")
                outcome.message += f", unless it is given `{decoder.positions[0]}`"
        return outcome


class _Decoder:
    """Calls a model as the usual conventions have it: the cache is returned, or an empty one is filled."""

    def __init__(self, relations: Relations) -> None:
        self._relations, self._reruns = relations, relations.reruns
        self._batch = batch = relations.reruns.batch
        self._parameters = self._parameters_of_decoder()
        self.cache = next((name for name in self._parameters if _CACHE.fullmatch(name)), None)
        self.positions = list(filter(_POSITIONS.fullmatch, self._parameters))
        self.gives_positions = any(name in batch.tensors for name in self.positions)
        first = batch.real if batch.documents is None else batch.real & (batch.documents == 0)
        row = int(first.sum(1).argmax())
        self._tokens = np.maximum(batch.tokens[row][first[row]], 0)
        self.length = len(self._tokens)
        self._name = "decoder_input_ids" if batch.lag else batch.main or ""
        given = batch.alone(row, 0, batch.real.shape[1]).named if batch.is_encoder_decoder else {}
        self._encoders = {name: value for name, value in given.items() if not re.search("decoder|label|cache", name)}

    def _parameters_of_decoder(self) -> Mapping[str, inspect.Parameter]:
        """An adapter takes any keyword, and passes it on."""
        framework, own = self._reruns.framework, self._batch.parameters
        for module, _ in framework.tree.walk(self._reruns.model).values():
            parameters = inspect.signature(framework.forward_of(module)).parameters
            if any(map(_CACHE.fullmatch, parameters)):
                return parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
        return own

    def _inputs(self, start: int, stop: int, **more: Any) -> Inputs:
        framework, main = self._reruns.framework, self._batch.tensors[self._batch.main or ""]
        shape = (-1, 1) if self._batch.is_time_major else (1, -1)
        named = self._encoders | {self._name: framework.like(self._tokens[start:stop].reshape(shape), main)} | more
        for name in self.positions if self.gives_positions else ():
            positions = np.arange(start, stop)
            named[name] = framework.like(
                positions.reshape(shape) if name.endswith("s") and "_pos" not in name else positions, main
            )
        named |= dict.fromkeys(filter(_OFFSET.fullmatch, self._parameters), start)
        return Inputs(named, 0, Layout(1, stop - start, self._batch.is_time_major))

    def _prefill(self, stop: int, window: range) -> tuple[Trace, Any]:
        switch = {"use_cache": True} if "use_cache" in self._parameters else {}
        empty: Any
        for empty in (None, {}, []):
            given = {} if empty is None else {str(self.cache): empty}
            try:
                inputs = self._inputs(0, stop, **switch, **given)
                self._reruns.restore()
                trace, result = self._reruns.traced(inputs, evaluates=True, goes_on=True, window=window)
            except Refused:
                continue
            if (cache := empty or self._cache_in(result)) is not None:
                return trace, cache
        raise LookupError

    def _cache_in(self, result: Any) -> Any:
        if isinstance(result, Mapping):
            return next((value for name, value in result.items() if _CACHE.fullmatch(name)), None)
        last = (
            result[-1]
            if isinstance(result, tuple | list) and len(result) > 1
            else getattr(result, str(self.cache), None)
        )
        return None if getattr(last, "ndim", 1) == 0 else last  # that would be the loss

    def _decode(self, position: int, *, window: range) -> Trace:
        """The pass that ends with the token at `position`."""
        first = self.length - _DECODED
        trace, cache = self._prefill(first, window if position < first else range(0))
        switch = {"use_cache": True} if "use_cache" in self._parameters else {}
        for own in range(first, position + 1):
            inputs = self._inputs(own, own + 1, **switch, **{str(self.cache): cache})
            trace, result = self._reruns.traced(
                inputs, evaluates=True, goes_on=True, window=window if own == position else range(0)
            )
            cache = cache if (returned := self._cache_in(result)) is None else returned
        return trace

    def _full(self, *, window: range = range(0), jitters: bool = False) -> Trace:
        return self._reruns.traced(self._inputs(0, self.length), evaluates=True, jitters=jitters, window=window)[0]

    def compare(self) -> Comparison:
        found: list[Comparison] = []
        try:
            if (base := self._full()).has_drawn:
                return Comparison(Judgement(), refusal="the model draws random numbers in eval mode too")
            jittered = functools.cache(functools.partial(self._full, jitters=True))
            # A fault shows in the first decoded token, or else builds up.
            for position in (self.length - _DECODED, self.length - 1):
                zero = np.zeros(1, int)
                pairing = Pairing(zero, zero + position, zero, zero)
                other = functools.partial(self._decode, position)
                found.append(
                    self._relations.compare_passes(base, self._full, other, jittered, pairing, first_result=True)
                )
                if found[-1].origin:
                    break
        except Refused as error:
            return Comparison(Judgement(), refusal=f"the model raises {error} when it is given tokens alone")
        except LookupError:
            return Comparison(Judgement(), refusal=f"the model returns nothing to pass as `{self.cache}`")
        return worst(found)
