"""Many pre-checks through one clean process, which takes longer to start than they take."""

import contextlib
import itertools

from trainprobe.accuracy.precheck.check import check_case, clean_process, plan
from trainprobe.accuracy.precheck.checker import Options
from trainprobe.accuracy.precheck.result import Precheck
from trainprobe.api.block import collecting
from trainprobe.collect.settings import Settings
from trainprobe.replay.references import Sources
from trainprobe.store.reader import open_run


@contextlib.contextmanager
def checking(folder, references=None):
    """Yields check(function, *args, online=True), which records the function and returns its pre-check."""
    numbers = itertools.count()
    with clean_process(Options("pytorch", references or Sources())) as process:

        def check(function, *args, online=True):
            check.run = str(folder / f"run{next(numbers)}")
            with collecting("precheck", Settings(check.run, [(0, 9)], precheck=online), overwrite=False):
                check.returned = function(*args)
            return again(check.run)

        def again(run):
            return Precheck([(case, check_case(process, case)) for case in plan(open_run(run), None, None, [])])

        check.again = again
        yield check


def blamed(result, severity="error"):
    return {(f.op, f.evidence["phase"]) for f in result.findings if f.severity == severity}
