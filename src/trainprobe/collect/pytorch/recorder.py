"""Everything that is recorded in one step."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from trainprobe import fingerprint
from trainprobe.collect.callsite import CallSites
from trainprobe.collect.module_gradients import add_module_gradients
from trainprobe.collect.pytorch.api_calls import ApiCalls
from trainprobe.collect.pytorch.arguments import tensors_in, to_json
from trainprobe.collect.pytorch.backward_calls import BackwardCalls
from trainprobe.collect.pytorch.collectives import Collectives
from trainprobe.collect.pytorch.fingerprints import reduced_precision
from trainprobe.collect.pytorch.ledger import Ledger, Memory
from trainprobe.collect.pytorch.module_calls import ModuleCalls
from trainprobe.collect.pytorch.names import Names
from trainprobe.collect.pytorch.no_grad_passes import NoGradPasses
from trainprobe.collect.pytorch.shards import Placements
from trainprobe.collect.pytorch.tape import Tape
from trainprobe.collect.pytorch.updates import Updates
from trainprobe.collect.pytorch.whole import WholeWriter
from trainprobe.collect.settings import Settings
from trainprobe.collect.signatures import Signatures
from trainprobe.store.folder import Folder
from trainprobe.store.schema import MAX_CALLS_PER_STEP, Kind
from trainprobe.store.tables import write_step

T = TypeVar("T")
_SITES = CallSites(os.path.dirname(torch.__file__))


class Recorder:
    def __init__(
        self,
        folder: Folder,
        level: str,
        settings: Settings,
        names: Names,
        carried: dict[int, Memory],
        on_failure: Callable[[Exception], None],
        signatures: Signatures | None = None,
    ) -> None:
        """`signatures` are those of the earlier steps, for a pre-check."""
        self._signatures = (signatures or Signatures()) if settings.precheck else None
        self._folder = folder
        self._on_failure = on_failure
        self._lock = threading.RLock()  # backward runs a thread per device
        self._open = True
        self.level = level
        self.prechecks = settings.precheck
        globs = settings.tensors
        self.tape = tape = Tape(
            Ledger(carried),
            WholeWriter(lambda name, data: self._folder.write(name, data, is_private=True)),
            names,
            _SITES,
            self.guarded,
            sees_calls=level == "api",
            keeps_all="*" in globs,
        )
        self.api = ApiCalls(tape, self._signatures)
        self.passes = NoGradPasses(tape, settings.budget)
        self.modules = ModuleCalls(tape, globs)
        self.backward = BackwardCalls(tape, globs, self.api.from_gradients)
        placements = Placements(settings.hints())
        self.updates = Updates(tape, placements)
        self.collectives = Collectives(tape, placements)

    def guarded(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """The one door into the recorder: nothing that goes wrong behind it reaches the job."""
        if not self._open:
            return None
        with self._lock, torch._C.DisableTorchFunction():
            try:
                if len(self.tape.calls) >= MAX_CALLS_PER_STEP:
                    raise OverflowError(f"a step has over {MAX_CALLS_PER_STEP:,} calls; use --level module")
                return method(*args, **kwargs)
            except Exception as error:
                self._open = False
                self._on_failure(error)
                return None

    def save(self, name: str, value: Any) -> None:
        tape = self.tape
        tensors = tensors_in(value, "value")
        row = tape.draft(Kind.SAVED, "trainprobe.save", tape.sites.current(), to_json({"name": name}))
        row.inputs, row.input_names = tape.resolve(tensors), [place for place, _ in tensors]
        for place, (_, tensor) in enumerate(tensors):
            if row.inputs[place] < 0:  # a gradient, saved from a hook
                row.inputs[place] = tape.gradients.read(tensor, -1, again=False)
            tape.keep(row.inputs[place], tensor)
        tape.append(row)

    def has_work(self) -> bool:
        """False for the few calls between the last optimizer step and the end of the script."""
        return any(call.kind in (Kind.MODULE, Kind.LOSS, Kind.UPDATE, Kind.SAVED) for call in self.tape.calls)

    def move(self, folder: Folder) -> None:
        """The step has been given another number. Whole tensors may have been written already."""
        earlier, self._folder = self._folder, folder
        if earlier.exists() and earlier.path != folder.path:
            earlier.move(folder)

    def abandon(self) -> None:
        self._open = False
        self.tape.gradients.close()

    def write(self, *, complete: bool) -> None:
        self.abandon()
        tape = self.tape
        with self._lock, torch._C.DisableTorchFunction():
            tape.whole.flush()
            rows, digests = tape.ledger.fingerprints.collect()
            order = np.array([tensor.fingerprint for tensor in tape.ledger.rows], np.int64)
            rows, digests = rows[order], digests[order]
            scales = {id(scale): float(scale) for scale in {id(s): s for s in tape.gradients.scaled.values()}.values()}
            taken = tape.ledger.margins.collect()
            margins = {n: taken[order[n]] for n in sorted(tape.ledger.borders) if order[n] in taken}
            for number, scale in tape.gradients.scaled.items():
                rows[number, : fingerprint.ABSMAX + 1] /= scales[id(scale)]
                if number in margins:
                    margins[number] = margins[number] / np.float32(scales[id(scale)])
        add_module_gradients(tape.calls)
        if self._signatures is not None:
            self._signatures.end_step(counts=not self.updates.skipped)
        if self.collectives.unfinished():
            tape.notes.add("collectives that nothing waited for in Python were not read")
        device = tape.device.type if tape.device is not None else "cpu"
        marker = {
            "complete": complete,
            "level": self.level,
            "device": device,
            "autocast": tape.autocast,
            "loss_scale": max(scales.values(), default=None),
            "update_skipped": self.updates.skipped,
            "reduced_precision": {family: reduced_precision(device, family) for family in ("matmul", "conv")},
            "module_settings": self.modules.unseen_settings,
            "directions": list(tape.directions.samples.items()),
            "notes": sorted(tape.notes),
            "unrecorded": self.passes.left_out(),
        }
        write_step(self._folder, tape.calls, tape.ledger.rows, rows, digests, marker, margins, self.updates.shards)
