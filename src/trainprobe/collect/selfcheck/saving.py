"""Saving and loading must restore what training has changed."""

from __future__ import annotations

from trainprobe.collect.module_tree import joined
from trainprobe.collect.selfcheck.framework import Refused
from trainprobe.collect.selfcheck.judging import Pairing
from trainprobe.collect.selfcheck.layout import Kind, signature
from trainprobe.collect.selfcheck.relations import Relations
from trainprobe.collect.selfcheck.reruns import ModuleState
from trainprobe.common.module_paths import owner_of
from trainprobe.store.run.schema import Role
from trainprobe.store.run.selfcheck import Check, Outcome, Status


def check_saving(relations: Relations, start: ModuleState) -> Outcome:
    """It loads into a model that is like a new one: other weights, and the buffers of the `start`. Do this last."""
    reruns = relations.reruns
    framework, model = reruns.framework, reruns.model
    weights = {name: own for role, name, own in framework.tree.named_weights(model) if role is Role.PARAMETER}
    weights = {name: own for name, own in weights.items() if own.requires_grad}
    paths = {key: path for key, (_, path) in framework.tree.walk(model).items()}
    # One with a value for each sample is carried from one batch to the next.
    start.tensors = [
        own for own in start.tensors if reruns.batch.layout.rows not in own[2].shape[:2] or own[2].ndim < 2
    ]
    held = {
        joined(paths[id(module)], name): (module, name) for module, name, *_ in start.tensors if id(module) in paths
    }

    def signatures() -> dict[str, bytes | None]:
        now = weights | {name: getattr(*place, None) for name, place in held.items()}
        return {name: signature(framework, own) for name, own in now.items() if framework.is_tensor(own)}

    with reruns.together():
        if framework.is_sharded(model):
            return Outcome(Check.SAVING, Status.SKIPPED, "the model is sharded")
        trained = reruns.base(evaluates=True), reruns.base(evaluates=True, jitters=True)
        reruns.restore()
        before = signatures()
        try:
            with framework.reloaded(model):
                start.restore_tensors()
                for weight in weights.values():
                    framework.overwrite(weight, -weight)
        except Refused as error:
            return Outcome(Check.SAVING, Status.UNSURE, f"saving and loading the model raises {error}")
        after = signatures()
        lost = [name for name in before if after.get(name) != before[name]]
        for name in weights.keys() & lost:
            framework.overwrite(weights[name], -weights[name])
        if lost and lost[0] not in weights:  # a cache or a statistic need not be saved
            reruns.keep_state()
            again = reruns.traced(evaluates=True)[0]
            pairing = Pairing.at(reruns.batch.real, Kind.SAMPLES)
            found = relations.compare_passes(
                trained[0], lambda window: trained[0], lambda window: again, lambda: trained[1], pairing
            )
            lost = lost if found.origin else []
    if not lost:
        return Outcome(Check.SAVING, Status.PASSED, "saving and loading restores the model")
    more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
    message = f"saving and loading does not restore `{lost[0]}`{more}, which training changes"
    return Outcome(Check.SAVING, Status.FAILED, message, "not-saved", owner_of(lost[0]))
