"""Pipelines and GPU traces played through on paper, so that every time is known. Times are microseconds."""

import itertools
import json

from tests.profiling.simulated import Rank

SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


def order_of(schedule, stage, stages, count):
    forwards, backwards = ([(kind, batch) for batch in range(count)] for kind in ("forward", "backward"))
    ahead = count if schedule == "GPipe" else min(stages - stage - 1, count)
    steady = itertools.chain.from_iterable(zip(forwards[ahead:], backwards, strict=False))
    return [*forwards[:ahead], *steady, *backwards[count - ahead :]]


def played(schedule, times, count, link=0):
    """By stage, each pass with its start and end. A backward pass takes twice the stage's time."""
    waiting = [order_of(schedule, stage, len(times), count) for stage in range(len(times))]
    ends, passes = {}, [[] for _ in times]
    while any(waiting):
        for stage, own in enumerate(waiting):
            while own:
                kind, batch = own[0]
                source = stage + (1 if kind == "backward" else -1)
                if 0 <= source < len(times) and (source, kind, batch) not in ends:
                    break
                start = max(ends.get((source, kind, batch), -link) + link, passes[stage][-1][3] if passes[stage] else 0)
                ends[stage, kind, batch] = start + times[stage] * (1 + (kind == "backward"))
                passes[stage].append((*own.pop(0), start, ends[stage, kind, batch]))
    return passes


def write_pipeline(folder, schedule, replicas, count, *, link=0, is_marked=True, sizes=None, skew=0, only=None):
    """`replicas` has each copy's stage times. The host is far ahead of the device, as on a real GPU."""
    plays, stages = [played(schedule, times, count, link) for times in replicas], len(replicas[0])
    period = max(play[0][-1][3] for play in plays) + 100
    for replica, stage in itertools.product(range(len(replicas)), range(stages)):
        job, sequence = Rank(stage * len(replicas) + replica, stages * len(replicas)), 0
        size = sizes[stage] if sizes else 64
        clock = abs(skew) * (stage if skew > 0 else stages - 1 - stage)
        job.host += clock
        for place, _ in enumerate(job.steps(4)):
            origin = free = 1000 + place * period + clock
            job.host = origin - 900
            for kind, batch, start, end in [*plays[replica][stage], ("end", 0, period - 100, period - 100)]:
                with job.inside("record_param_comms", "op") as caller:
                    op = "allreduce" if kind == "end" else "recv"
                    job.add(
                        "collective",
                        SEND_RECV,
                        free,
                        origin + start - free,
                        job.launch(cost=0.1),
                        caller,
                        op=op,
                        size=0,
                    )
                if kind == "end":
                    break
                sequence = place * count + batch
                with job.inside(f"pipeline: {kind} {batch}, stage {stage} of {stages}" if is_marked else "other"):
                    name = "aten::linear" if kind == "forward" else "autograd::engine::evaluate_function: MmBackward0"
                    with job.inside(name, "op", shapes=((size, 64), (64, 64)), sequence=sequence) as caller:
                        job.add("kernel", "sm90_gemm", origin + start, end - start, job.launch(cost=0.1), caller)
                free = origin + end
        if only is None or job.rank in only:
            job.write_kineto(folder)
    return folder


def write_gpu_trace(path, calls, device="NVIDIA H100 80GB HBM3"):
    """Each call is an operator's name, shapes and dtype, and its kernel's name and time."""
    events, now = [], 0
    for link, (name, shapes, dtype, kernel, time) in enumerate(calls, 1):
        host, inputs = {"ph": "X", "pid": 1, "tid": 1}, {"Input Dims": shapes, "Input type": [dtype] * len(shapes)}
        joined = {"args": {"correlation": link}}
        events += [host | {"cat": "cpu_op", "name": name, "ts": link * 10 - 10, "dur": 9, "args": inputs}] * bool(name)
        events.append(
            host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": link * 10 - 10, "dur": 2} | joined
        )
        events.append({"ph": "X", "pid": 0, "tid": 7, "cat": "kernel", "name": kernel, "ts": now, "dur": time} | joined)
        now += time
    path.write_text(json.dumps({"deviceProperties": [{"name": device}], "traceEvents": events}))
    return path
