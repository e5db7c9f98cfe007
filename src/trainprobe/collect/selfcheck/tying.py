"""Weights that should be tied must be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from trainprobe.collect.module_tree import joined
from trainprobe.collect.selfcheck.batch import settings_of
from trainprobe.collect.selfcheck.framework import Framework, Tensor
from trainprobe.collect.selfcheck.layout import signature
from trainprobe.store.run.schema import Role
from trainprobe.store.run.selfcheck import Check, Outcome, Status

Matrix = tuple[str, str, Tensor]  # its module's path, its name, and itself


def _matrices(framework: Framework, model: Any, *, of_embeddings: bool) -> Iterator[Matrix]:
    for module, path in framework.tree.walk(model).values():
        if any("Embedding" in cls.__name__ for cls in type(module).__mro__) == of_embeddings:
            for role, name, tensor in framework.tree.own_weights(module):
                if role is Role.PARAMETER and tensor.ndim == 2 and tensor.shape[0] > 1:
                    yield path, joined(path, name), tensor


def check_tying(framework: Framework, model: Any) -> Outcome:
    """Before the first update. An output layer that begins as a copy of the embedding was meant to be tied to it."""
    declared = next((value for name, value in settings_of(framework, model) if name == "tie_word_embeddings"), None)
    embeddings, others = (list(_matrices(framework, model, of_embeddings=own)) for own in (True, False))
    outcome = Outcome(Check.TYING, Status.SKIPPED, "no weight is declared as tied, or equals the embedding")
    ends = _declared_ends(model) if declared else set()
    for (_, name, embedding), (module, other_name, other) in itertools.product(embeddings, others):
        if embedding is other:
            return Outcome(Check.TYING, Status.PASSED, f"`{other_name}` is tied to `{name}`")
        if embedding.shape != other.shape or not (embedding.requires_grad or other.requires_grad) or declared is False:
            continue
        if framework.share_memory(embedding, other):
            return Outcome(Check.TYING, Status.PASSED, f"`{other_name}` shares its memory with `{name}`")
        own = signature(framework, embedding)
        if ends == {id(embedding), id(other)}:
            reason = "the configuration has `tie_word_embeddings`"
        elif own is not None and any(own) and own == signature(framework, other):
            reason = "it begins as a copy of it"
        else:
            continue
        message = f"`{other_name}` is not tied to `{name}`, although {reason}"
        outcome = Outcome(Check.TYING, Status.FAILED, message, "tie-lost", module)
    return outcome


def _declared_ends(model: Any) -> set[int]:
    """The weights of the input and output embeddings, by transformers' convention."""
    try:
        return {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
    except (AttributeError, NotImplementedError):
        return set()
