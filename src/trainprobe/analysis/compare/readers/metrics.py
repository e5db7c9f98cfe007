"""A monitored run's metrics, as curves."""

from __future__ import annotations

from trainprobe.analysis.monitor.analysis import no_steps
from trainprobe.analysis.monitor.job import Lockstep, WholeJob
from trainprobe.analysis.monitor.layers import Order
from trainprobe.store.folder import Folder
from trainprobe.store.run.metrics import Series, find_attempts

EVERY_STEP = ("lr", "loss", "grad_norm", "gradient.norm")
MOMENTS = ("moment1.rms", "moment2.rms")
_OF_ONE_RANK = ("weight.probe", "gradient.probe", "buffer.rms", *MOMENTS)
OF_A_RESUME = ("point.checksum", "point.rms", "point.updates", "point.generator", "loss_scale", *_OF_ONE_RANK)
EVERY_SAMPLE = ("weight.norm", "activation.rms", "activation_gradient.rms", "update.ratio")


class Curves:
    """Of a job's first attempt, with its ranks joined."""

    def __init__(self, run: Folder) -> None:
        workers, job = find_attempts(run).get(0, {}), WholeJob()
        self.ranks, self.order = sorted(workers), Order()
        self.points: dict[str, dict[int, Series]] = {metric: {} for metric in (*EVERY_STEP, *EVERY_SAMPLE)}
        self.readings: dict[str, dict[int, Series]] = {metric: {} for metric in OF_A_RESUME}  # these are no curves
        self.batches: dict[int, float] = {}
        self.steps: list[int] = []
        self.skipped: set[int] = set()
        for frames in Lockstep().steps(workers, is_over=True):
            if len(frames) < len(workers) or any("unfinished" in frame.metrics for frame in frames.values()):
                continue
            whole, first = job.frame(frames), frames[self.ranks[0]]
            self.order.learn(whole)
            self.steps.append(whole.step)
            if "skipped" in whole.metrics:
                self.skipped.add(whole.step)
            if "batch" in first.metrics:
                self.batches[whole.step] = first.number("batch")
            for metric, frame in ((m, first if m in _OF_ONE_RANK else whole) for m in OF_A_RESUME):
                if metric in frame.metrics:
                    self.readings[metric][whole.step] = Series(
                        frame.series(metric).names, frame.series(metric).values.copy()
                    )
            # A skipped step has a loss, but its gradients have overflowed on purpose.
            for metric in ("loss",) if "skipped" in whole.metrics else self.points.keys() & whole.metrics.keys():
                names, values = whole.series(metric)
                self.points[metric][whole.step] = Series(names, values.copy())  # a view would keep its whole file
        if not self.steps:
            raise no_steps(run)

    def values(self, metric: str, step: int) -> dict[str, float]:
        series = (self.points.get(metric) or self.readings.get(metric) or {}).get(step)
        return {} if series is None else dict(zip(series.names, series.values.tolist(), strict=True))

    def renumber(self, offset: int) -> None:
        """Its step `offset` becomes step 0, and the earlier ones negative."""
        for held in (self.points, self.readings):
            held.update({metric: {step - offset: own for step, own in held[metric].items()} for metric in held})
        self.batches = {step - offset: batch for step, batch in self.batches.items()}
        self.steps, self.skipped = [step - offset for step in self.steps], {step - offset for step in self.skipped}
