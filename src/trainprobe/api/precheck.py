"""trainprobe.precheck and trainprobe.reference"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from trainprobe.api.collecting import Location, Selection, collecting
from trainprobe.collect.preparing import place_in_job
from trainprobe.collect.settings import Settings
from trainprobe.common.spans import parse_optional_spans, parse_spans
from trainprobe.errors import notify
from trainprobe.findings import Finding
from trainprobe.replay import references
from trainprobe.replay.signatures import DEFAULT_STEPS

if TYPE_CHECKING:
    from trainprobe.analysis.precheck.check import Precheck

F = TypeVar("F", bound=Callable[..., Any])


def reference(operator: Any) -> Callable[[F], F]:
    """Register the decorated function as what `operator` should compute.

    The function gets the call's arguments on the CPU, with floats as float64, and must be differentiable.

    Args:
        operator: A name from the pre-check's table, a `torch.library` operator, or an autograd function's class.
    """
    name = references.name_of(operator)

    def register(function: F) -> F:
        references.register(name, function)
        return function

    return register


@contextlib.contextmanager
def precheck(
    run: Location | None = None,
    *,
    steps: Selection = DEFAULT_STEPS,
    ranks: Selection | None = None,
    dropout: bool = True,
    overwrite: bool = False,
) -> Iterator[Precheck]:
    """Check the calls inside the `with` block, as `trainprobe precheck` would. The result fills when the block ends.

    Args:
        run: The folder for the tensors, the table and the reproducers. Without it, nothing is kept.
        steps: The steps to check, as in "0-2,10", "5-" or "all". By default 0-9, 12, 16, 24, 32, 48 and so on.
        ranks: The ranks to check, in the same form. Each rank checks its own calls.
        dropout: False turns dropout off, so that attention can be checked.
        overwrite: Whether to replace a run that the folder already holds.

    Yields:
        A result with `findings`, `apis`, `checked`, `signatures` and `to_json()`.
    """
    from trainprobe.analysis.precheck.check import Precheck

    result = Precheck()
    chosen = parse_spans(steps, "steps"), parse_optional_spans(ranks, "ranks")
    with contextlib.ExitStack() as stack:
        location = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainprobe-")) if run is None else run
        settings = Settings(os.fspath(location), *chosen, "api", dropout=dropout, precheck=True)
        with collecting("precheck", settings, overwrite=overwrite) as is_recording:
            yield result
        if is_recording:
            try:
                _check(settings, result, keeps_report=run is not None)
            except Exception as error:  # the job goes on
                result.notes.append(Finding("warning", "not-checked", f"the pre-check failed: {error}"))
                notify(result.notes[-1].message)


def _check(settings: Settings, result: Precheck, *, keeps_report: bool) -> None:
    from trainprobe.analysis.precheck.check import REPORT, check_run, write_report
    from trainprobe.common.spans import covers
    from trainprobe.store.run.reader import open_run

    rank = place_in_job().rank
    if rank is not None and settings.ranks is not None and not covers(settings.ranks, rank):
        return
    run = open_run(settings.run)
    report = run.folder.child(REPORT if not rank else f"{REPORT}.{rank}") if keeps_report else None
    sources = references.Sources(packed=references.pack_registered())
    found = check_run(run, references=sources, report=report, ranks=None if rank is None else [(rank, rank)])
    result.checks, result.notes = found.checks, found.notes
    wrong = [api.op for api in result.apis if api.status == "error"]
    table = f"; see {write_report(result, report)[0]}" if report is not None else ""
    notify(f"checked {result.checked} of {result.signatures} signatures; wrong: {', '.join(wrong) or 'none'}{table}")
