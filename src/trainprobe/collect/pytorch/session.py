"""The recording of one process, from its import of PyTorch to its last recorded step."""

from __future__ import annotations

import os
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import dataloader

from trainprobe.collect.patches import Patches
from trainprobe.collect.pytorch import randomness
from trainprobe.collect.pytorch.compiled import watch_compile
from trainprobe.collect.pytorch.configuration import rank_and_world_size
from trainprobe.collect.pytorch.interceptors import Interceptors
from trainprobe.collect.pytorch.names import Names
from trainprobe.collect.pytorch.optimizers import OptimizerWatch
from trainprobe.collect.pytorch.recorder import Recorder
from trainprobe.collect.pytorch.run_configuration import RunConfiguration
from trainprobe.collect.pytorch.updates import parameters_of
from trainprobe.collect.settings import LARGE_JOB, Settings
from trainprobe.collect.shutdown import Shutdown
from trainprobe.collect.steps import StepClock
from trainprobe.errors import notify
from trainprobe.store.folder import Folder, open_folder
from trainprobe.store.writer import claim_rank

if TYPE_CHECKING:
    from trainprobe.collect.pytorch.ledger import Memory

T = TypeVar("T")


class Session:
    """Waits for the first forward pass, so that launchers and loader workers never claim a rank."""

    def __init__(self, settings: Settings) -> None:
        self.recorder: Recorder | None = None
        self.thread: int | None = None  # the training thread, once it has shown itself
        self._settings = settings
        self._clock = StepClock(parameters_of)
        self._names = Names()
        self._carried: dict[int, Memory] = {}
        self._folder: Folder | None = None
        self._level = "api"
        self._shutdown: Shutdown | None = None
        self._finished = False
        self._step_is_over = False
        self._kept_tensors = False
        self._lasting = Patches()  # these hold for the whole job, recorded or not
        if not settings.dropout:
            randomness.disable_dropout(self._lasting)
        self.configuration = RunConfiguration()
        if settings.seed is not None:
            randomness.make_deterministic(settings.seed)
        self.interceptors = Interceptors(self)
        self._optimizers = OptimizerWatch(self)
        watch_compile(self._lasting, self.interceptors, lambda: self.counts_passes or self.recorder is not None)
        os.register_at_fork(after_in_child=self._forked)
        self.interceptors.refresh()

    @property
    def counts_passes(self) -> bool:
        return not self._finished and (self.thread is None or not self._clock.has_optimizer)

    def safely(self, method: Callable[..., T], *args: Any) -> T | None:
        try:
            return method(*args)
        except Exception as error:
            self._fail(error)
            return None

    def start(self) -> None:
        if self.thread is not None or self._finished:
            return
        self.thread = threading.get_ident()
        self.configuration.end_set_up()
        rank, world_size = rank_and_world_size()
        if torch.utils.data.get_worker_info() is not None or not self._settings.wants_rank(rank, world_size):
            self._finish()
            return
        self._level = self._settings.level_for(world_size)
        if world_size > LARGE_JOB and rank == 0 and None in (self._settings.ranks, self._settings.level):
            chosen = "rank 0" if self._settings.ranks is None else "the chosen ranks"
            notify(f"{world_size} ranks: recording {chosen} at {self._level} level; --ranks and --level override")
        worker = {
            "world_size": world_size,
            "framework": "pytorch",
            "framework_version": str(torch.__version__),
            "python": platform.python_version(),
            "host": platform.node(),
        }
        self._folder = claim_rank(open_folder(self._settings.run), rank, worker)
        self._shutdown = Shutdown(self._flush)
        self._begin_step()

    def model_called(self, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.start()
        self._optimizers.recover()
        self.end_step_if_due()
        key = hash(model) if isinstance(model, str) else id(model)
        if not self._finished and self._clock.model_called(key):
            self._next_step()
            self._clock.model_called(key)
        if self.recorder is not None:
            self.recorder.tape.micro_step = self._clock.micro_step
        if not self._finished:
            when, call = (self._clock.step, self._clock.micro_step), {"args": args, "kwargs": kwargs}
            self.configuration.model_called(model, call, when, sees_calls=self._level == "api")
            if self.recorder is None:
                self.configuration.close()

    def optimizer_created(self, optimizer: Any) -> None:
        self._clock.optimizer_created(optimizer)
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if weights and not any(isinstance(weight, torch.nn.Parameter) for weight in weights):
            self.start()  # a model of bare tensors will never call a module

    def optimizer_starting(self, optimizer: Any) -> None:
        self.configuration.optimizer_starting(optimizer)
        if self._clock.has_stepped(optimizer):
            self._step_is_over = True
            self.end_step_if_due()

    def optimizer_stepped(self, optimizer: Any) -> None:
        self.start()
        self._step_is_over |= self._clock.optimizer_stepped(optimizer)
        self.end_step_if_due()

    def end_step_if_due(self) -> None:
        """An optimizer may step inside backward() or compiled code; the step then ends after it."""
        if self._step_is_over and not (self.interceptors.depth or self._finished):
            self._next_step()

    def save(self, name: str, value: Any) -> None:
        self.safely(self.start)
        if self.recorder is not None and not self.interceptors.suspended:
            self.recorder.guarded(self.recorder.save, name, value)

    def close(self, *, failed: bool) -> None:
        if self.thread is None and not failed:
            notify("nothing was recorded: no module was called inside the `with` block")
        self._flush(failed)
        self._optimizers.remove()
        self._lasting.undo()

    def _begin_step(self) -> None:
        settings, step = self._settings, self._clock.step
        if self._folder is None or self._shutdown is None or not settings.wants_steps_from(step):
            self._finish()
            return
        if settings.wants_step(step):
            self._names.refresh()
            folder = self._folder.child(f"step{step}")
            self.recorder = Recorder(folder, self._level, settings, self._names, self._carried, self._fail)
        elif step:
            self.configuration.close()
        self._shutdown.guard_sigterm(self.recorder is not None)
        self.interceptors.new_step()
        self.interceptors.refresh()

    def _next_step(self) -> None:
        self._write(complete=True)
        self._step_is_over = False
        self._clock.advance()
        self._begin_step()

    def _write(self, *, complete: bool) -> None:
        """On the training thread, on purpose: once the next step begins, no kill can lose this one."""
        recorder, self.recorder = self.recorder, None
        if self._folder is not None and not self._finished:
            self.configuration.write(self._folder)
        if recorder is None:
            return
        self.interceptors.refresh()
        if recorder.has_work():
            recorder.write(complete=complete)
            if self._settings.tensors and not (self._kept_tensors or recorder.tape.whole.kept_any):
                notify(f"--tensors {' '.join(self._settings.tensors)} matched no module; try a glob like '*.mlp'")
            self._kept_tensors = True
        self._carried = recorder.tape.ledger.computed_memories()

    def _flush(self, failed: bool) -> None:
        self.safely(lambda: self._write(complete=not failed))
        self.safely(self._finish)

    def _finish(self) -> None:
        self._finished = True
        recorder, self.recorder, self._carried = self.recorder, None, {}
        if recorder is not None:
            recorder.abandon()
        if self._shutdown is not None:
            self._shutdown.cancel()
        self._optimizers.remove()
        self.configuration.close()
        self.interceptors.refresh()

    def _fail(self, error: Exception) -> None:
        if self._finished:
            return
        self._finished = True
        if isinstance(error, OSError):
            cause = f"cannot write to {self._settings.run}: {error.strerror or error}"
        else:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        notify(f"recording stopped at step {self._clock.step} ({cause}); training goes on")
        if os.environ.get("TRAINPROBE_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        self.safely(self._finish)

    def _forked(self) -> None:
        if self.thread is not None and not self._finished:
            self.safely(self._finish)
        elif any(frame.f_code.co_filename == dataloader.__file__ for frame, _ in traceback.walk_stack(None)):
            self.safely(self.configuration.close)  # a loader worker would keep the hooks of the set-up for good
