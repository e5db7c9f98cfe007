"""The trace formats that can be read. A new one needs a file with its reader, and a line in `FORMATS`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from trainprobe.formats.trace_files import File


class Format(NamedTuple):
    """One kind of file that a profiler writes.

    Attributes:
        name: The key of its files in `Source.files`.
        pattern: Matches the whole name of such a file, in lower case and without `.gz`.
        reader: `module:function`, where a leading dot stands for this package. It is imported only when a file is
            read, so that a query which the cache answers stays fast. It is called as `function(events, files, source)`
            and adds to `events`, an `EventList`.
        scope: "file" if each file is a trace of its own, "folder" if the files of one folder together describe one
            rank, and "extra" if such a file only adds to the others in its folder.
        replaced_by: It is not read if the source has files of all these formats.
        suffix: A file that the user names is of this format if it ends so and matches no pattern.
        certain: A file whose name lacks this pattern may be no trace, so it is skipped without a warning if it is none.
    """

    name: str
    pattern: str
    reader: str
    scope: Literal["file", "folder", "extra"] = "file"
    replaced_by: tuple[str, ...] = ()
    suffix: str | None = None
    certain: str = ""


_TIMELINE = r"trace_view\.json|msprof_(slice_\d+_)?\d+(_slice_\d+)?\.json"
_DATABASE = r"ascend_(pytorch|mindspore)_profiler(_\d+)?\.db|msprof_\d+\.db"

# They are read in this order, and a file is of the first format that matches it.
FORMATS = [
    Format("timeline", _TIMELINE, ".traces:read_trace", "folder"),
    Format("database", _DATABASE, ".ascend_database:read_database", "folder", ("timeline",), suffix="db"),
    Format("kernels", r"kernel_details\.csv|op_summary.*\.csv", ".ascend_tables:read_kernels", "folder", suffix="csv"),
    Format("analysis", r"analysis\.db", ".ascend_database:read_analysis", "folder", ("steps", "collectives")),
    Format("steps", r"step_trace_time\.csv", ".ascend_tables:read_step_times", "folder"),
    Format("statistics", r"op_statistic.*\.csv", ".ascend_tables:read_statistics", "folder"),
    Format("collectives", r"communication\.json", ".ascend_tables:read_collectives", "extra"),
    Format("links", r"communication_matrix\.json", ".ascend_tables:read_links", "extra"),
    Format("trace", r".*\.(json|trace)", ".traces:read_trace", certain="trace|rank"),
    Format("notes", "", ".traces:read_trace", "extra"),  # our own, found by their place in a run
]


def format_of(file: File, formats: Iterable[Format]) -> Format | None:
    name = file.name.removesuffix(".gz")
    return next((found for found in formats if re.fullmatch(found.pattern, name)), None)
