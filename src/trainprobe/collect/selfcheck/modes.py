"""In eval mode a model drops nothing out, and `train()` freezes nothing that the job trains."""

from __future__ import annotations

import re

from trainprobe.collect.selfcheck.judging import Pairing
from trainprobe.collect.selfcheck.layout import Kind
from trainprobe.collect.selfcheck.relations import Relations
from trainprobe.collect.selfcheck.reruns import Reruns
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.selfcheck import Check, Outcome, Status

_DROPS_OUT = re.compile("(?i)dropout|attention|attn")


def check_modes(relations: Relations) -> Outcome:
    reruns, batch = relations.reruns, relations.reruns.batch
    outcome = Outcome(
        Check.MODES, Status.PASSED, "eval mode turns dropout off, and `train()` freezes no trained weight"
    )
    with reruns.together():
        if reruns.base().has_drawn and (base := reruns.base(evaluates=True)).has_drawn:
            found = relations.compare_passes(
                base,
                lambda window: reruns.traced(evaluates=True, window=window)[0],
                lambda window: reruns.traced(evaluates=True, redraws=True, window=window)[0],
                lambda: reruns.base(evaluates=True, jitters=True),
                Pairing.at(batch.real, Kind.SAMPLES, Kind.WHOLE),
            )
            # Other draws, such as a VAE's sample, are meant.
            if found.origin and _DROPS_OUT.search(found.origin.op):
                outcome = found.outcome(Check.MODES, "", "dropout-in-evaluation", "dropout stays on in eval mode")
    return _frozen_by_train(reruns) or outcome


def _frozen_by_train(reruns: Reruns) -> Outcome | None:
    framework, model = reruns.framework, reruns.model
    if (train := getattr(type(model), "train", None)) is None or not reruns.subject.training.get(id(model)):
        return None
    weights = {name: (own, own.requires_grad) for _, name, own in framework.tree.named_weights(model)}
    model.train()
    frozen = [name for name, (own, was_trained) in weights.items() if was_trained and not own.requires_grad]
    for own, was_trained in weights.values():
        if own.requires_grad != was_trained:
            own.requires_grad = was_trained
    if not frozen:
        return None
    more = f" and {len(frozen) - 1} more" if len(frozen) > 1 else ""
    message = f"the job trains `{frozen[0]}`{more}, which the model's own `train()` freezes"
    place = owner_of(frozen[0]), "train", *framework.sites.of_function(train)
    return Outcome(Check.MODES, Status.FAILED, message, "frozen-weight-trained", *place)
