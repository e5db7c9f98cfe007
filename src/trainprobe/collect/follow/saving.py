"""Keeping a follower from saving weights between its steps. They are the leader's, and would pass for its own."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from trainprobe.collect.follow.models import Models
from trainprobe.collect.hooks import Call, Hook, Run, Subscriptions
from trainprobe.errors import notify

SAVING = Hook(
    "torch.save",
    "torch.distributed.checkpoint.save",
    "safetensors.torch.serialize_file",
    "mindspore.save_checkpoint",
    "mindspore.train.serialization.save_checkpoint",
)
_DEPTH = 4


def writes_file(call: Call) -> bool:
    """For a call of `SAVING`."""
    given = [*call.args, *call.kwargs.values()]
    return bool(given) and not any(isinstance(value, io.BytesIO) for value in given[1:])


class SkippedSaves:
    def __init__(self, models: Models) -> None:
        self._models, self._subscriptions = models, Subscriptions()
        self._subscriptions.around(SAVING, self._saving)

    def refresh(self) -> None:
        """The script may have imported another library since."""
        SAVING.refresh()

    def close(self) -> None:
        self._subscriptions.close()

    def _saving(self, call: Call, run: Run) -> Any:
        given = [*call.args, *call.kwargs.values()]
        if not writes_file(call):
            return run()
        names = {weight.name for model in self._models for weight in model.weights if weight.is_parameter}
        if call.name != "save_checkpoint" and not self._holds_weights(given[0], names, _DEPTH):
            return run()
        notify("a follower is no valid training, so the script's checkpoint was not saved")
        return None

    def _holds_weights(self, value: Any, names: set[str], depth: int) -> bool:
        if not isinstance(value, Mapping):
            return any(id(value) in model.paths for model in self._models) or hasattr(value, "load_state_dict")
        # A wrapper puts its own name in front.
        keys = (key.split(".") for key in value if isinstance(key, str))
        if any(".".join(parts[start:]) in names for parts in keys for start in range(len(parts))):
            return True
        return depth > 0 and any(self._holds_weights(inner, names, depth - 1) for inner in value.values())
