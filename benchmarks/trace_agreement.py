"""Our figures against those of Holistic Trace Analysis and of Ascend's profiler, on real profiles.

python -m benchmarks.trace_agreement FOLDER...

Give it `tests/data` of facebookresearch/HolisticTraceAnalysis and `test` of Ascend/msinsight.
"""

import gzip
import json
import math
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

import trainprobe
from trainprobe.analysis.profile.readers.discovery import find_sources
from trainprobe.analysis.profile.readers.reading import read_source
from trainprobe.analysis.profile.timeline import Timeline

ROOT = pathlib.Path(__file__).parent.parent
PEERS = ROOT / "build/trace-peers/bin"


def peer_answers(folder: pathlib.Path) -> dict | None:
    command = [PEERS / "python", ROOT / "benchmarks/trace_peer.py", folder]
    environment = os.environ | {"HTA_DISABLE_NS_ROUNDING": "1"}  # it would shorten each kernel to whole microseconds
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def gap(ours: float, theirs: float) -> float:
    return abs(ours - theirs) / max(abs(ours), abs(theirs), 1)


def against_peer(trace: pathlib.Path, theirs: dict) -> dict[str, float]:
    """It leaves out the last step, and the idle time before the first kernel and after the last."""
    analysis = trainprobe.analyze(trace, steps=theirs["steps"] or None)
    steps = analysis.tables["steps"]

    def total(*columns: str) -> float:
        return sum(step[column] for step in steps for column in columns) * 1000

    ours = {
        "compute": total("compute_ms"),
        "other": total("exposed_ms", "copies_ms"),
        "idle": total("idle_ms") - (steps[0]["lead_ms"] + steps[-1]["tail_ms"]) * 1000,
    }
    gaps = {name: gap(value, theirs[name]) for name, value in ours.items()}
    if not math.isnan(theirs["overlap"]):
        gaps["overlap"] = abs(
            total("overlapped_ms") / max(total("overlapped_ms", "exposed_ms"), 1) - theirs["overlap"] / 100
        )
    kernels = {row["kernel"]: row["time_ms"] * 1000 * len(steps) for row in analysis.tables["kernels"]}
    named = {name: time for name, time in theirs["kernels"].items() if name != "others"}
    return gaps | {"kernels": max(gap(kernels.get(name, 0), time) for name, time in named.items())}


def cleaned(trace: pathlib.Path, steps: list[int]) -> bytes:
    """The trace without what the peer misreads, so that both tools measure the same work in the same time.

    It takes any event with a stream for a kernel: a wait, or the operator that calls Triton. It drops the
    copies that name no stream, and the work launched outside its steps, though that keeps the device busy in them.
    """
    content = json.loads(gzip.decompress(trace.read_bytes()))
    events = read_source(find_sources(trace)[0])
    timeline = Timeline(events, [step for step in events.facts.steps if step.step in steps or not steps])
    base = content.get("baseTimeNanoseconds", 0)
    first, last = (int(timeline.starts[0]) - base) / 1000, (int(timeline.ends[-1]) - base) / 1000
    kept = []
    for event in content["traceEvents"]:
        if event.get("cat") == "cpu_op":
            event.get("args", {}).pop("stream", None)
        if event.get("cat") == "mtia_ccp_events":
            event["args"].setdefault("stream", event["tid"])
        if event.get("ph") == "X" and "stream" in event.get("args", {}):
            start, end = max(event["ts"], first), min(event["ts"] + event["dur"], last)
            event |= {"ts": start, "dur": end - start}
        if event.get("cat") != "cuda_sync" and "ProfilerStep" not in event.get("name", "") and event.get("dur", 0) >= 0:
            kept.append(event)
    return gzip.compress(json.dumps(content | {"traceEvents": kept}, indent=1).encode(), 1)


def compare_trace(trace: pathlib.Path, name: object) -> None:
    with tempfile.TemporaryDirectory() as alone:
        given = pathlib.Path(shutil.copy(trace, alone))
        if (answers := peer_answers(given.parent)) is None:
            return show(name, None)
        (theirs,) = answers.values()
        show(name, gaps := against_peer(trace, theirs))
        if max(gaps.values()) > 0.005:
            given.write_bytes(cleaned(trace, theirs["steps"]))
            (again,) = peer_answers(given.parent).values()
            again["steps"] = theirs["steps"]
            if gaps["kernels"] <= 0.005:  # these go by launch, and not by time
                again["kernels"] = theirs["kernels"]
            show("  without what the peer misreads", against_peer(trace, again))
    return None


def against_profiler(source) -> dict[str, float] | None:
    facts = read_source(source).facts
    if not (facts.steps and facts.reported_steps):
        return None
    steps = {step["step"]: step for step in trainprobe.analyze(source.path).tables["steps"]}
    gaps: dict[str, float] = {}
    for theirs in facts.reported_steps:
        ours = {name: steps[theirs.step][f"{name}_ms"] for name in ("compute", "exposed", "overlapped")}
        ours["free"] = steps[theirs.step]["span_ms"] - ours["compute"] - ours["exposed"]
        for name, value in ours.items():
            gaps[name] = max(gaps.get(name, 0), gap(value * 1e6, getattr(theirs, name)))
    return gaps


def show(name: object, gaps: dict[str, float] | None) -> None:
    text = "the peer gives no answer" if gaps is None else "  ".join(f"{k} {v:.2%}" for k, v in gaps.items())
    print(f"{str(name)[-70:]:<70}  {text}", flush=True)


def main() -> None:
    for folder in map(pathlib.Path, sys.argv[1:]):
        for source in find_sources(folder):
            if source.files.keys() & {"steps", "analysis"}:
                if (gaps := against_profiler(source)) is not None:
                    show(source.path, gaps)
            elif source.files.keys() == {"trace"}:
                compare_trace(pathlib.Path(source.path), os.path.relpath(source.path, folder))


if __name__ == "__main__":
    main()
