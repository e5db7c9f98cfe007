"""A host that feeds a device, played through on paper, and written as Kineto or Ascend's profiler would.

Times are microseconds. The layouts of the files follow real profiles.
"""

import contextlib
import csv
import dataclasses
import gzip
import json
import re
import sqlite3

EPOCH = 1_736_408_883_000_000
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


@dataclasses.dataclass
class Event:
    sort: str  # op, range, launch, sync, kernel, collective or copy
    name: str
    start: float
    duration: float = 0
    link: int = 0
    step: int = 0
    caller: "Event | None" = None
    more: dict = dataclasses.field(default_factory=dict)


class Rank:
    def __init__(self, rank=0, world_size=1):
        self.rank, self.world_size = rank, world_size
        self.events = []
        self.host = self.device = self.network = 100.125
        self.number = 0
        self.step_ends = []

    def add(self, sort, name, start, duration=0, link=0, caller=None, **more):
        self.events.append(Event(sort, name, start, duration, link, self.number, caller, more))
        return self.events[-1]

    @contextlib.contextmanager
    def inside(self, name, sort="range", **more):
        event = self.add(sort, name, self.host, **more)
        self.host += 1
        yield event
        self.host += 1
        event.duration = self.host - event.start

    def steps(self, count=4):
        for self.number in range(3, 3 + count):
            with self.inside(f"ProfilerStep#{self.number}"):
                yield self.number
            self.step_ends.append(max(self.host, self.device, self.network))

    @property
    def step_ms(self):
        return (self.step_ends[-1] - self.step_ends[0]) / (len(self.step_ends) - 1) / 1000

    def launch(self, name="cudaLaunchKernel", cost=4):
        link = len(self.events) + 1
        self.add("launch", name, self.host, cost, link)
        self.host += cost
        return link

    def op(self, name, time, *, host=6, kernel=None, shapes=((64, 64),), sequence=None, sort="kernel", **more):
        with self.inside(name, "op", shapes=shapes, sequence=sequence) as caller:
            self.host += host
            link = self.launch()
            start = max(self.host + 2, self.device + 1)
            self.add(sort, kernel or f"{name.rpartition(':')[2].strip()}_kernel", start, time, link, caller, **more)
            self.device = start + time

    def sync(self):
        with self.inside("aten::item", "op"):
            end = max(self.host, self.device) + 2
            self.add("sync", "cudaStreamSynchronize", self.host, end - self.host)
            self.host = end

    def collective(self, time, *, size=1 << 26, kernel=NCCL, op="allreduce", waits=True):
        with self.inside("record_param_comms", "op") as caller:
            link = self.launch("cuLaunchKernelEx")
            start = max(self.host + 2, self.device + 1, self.network + 1)
            self.add("collective", kernel, start, time, link, caller, op=op, size=size)
            self.network = start + time
        if waits:
            self.join()

    def join(self):
        self.device = max(self.device, self.network)

    def layers(self, count=20, time=500):
        for layer in range(count):
            with self.inside(f"module: layers.{layer} @ model.py:7", "op"):
                self.op("aten::linear", time, kernel="sm90_gemm", sequence=self.number * 1000 + layer, type="MatMulV2")

    def backward(self, count=20, time=1000, after_each=lambda layer: None):
        for layer in reversed(range(count)):
            name = "autograd::engine::evaluate_function: AddmmBackward0"
            self.op(name, time, kernel="sm90_gemm", sequence=self.number * 1000 + layer, type="MatMulV2")
            after_each(layer)

    def kineto_events(self):
        categories = {"op": "cpu_op", "range": "user_annotation", "launch": "cuda_runtime", "sync": "cuda_runtime"}
        for event in self.events:
            more, arguments = event.more, {"correlation": event.link} if event.link else {}
            if more.get("sequence") is not None:
                arguments["Sequence number"] = more["sequence"]
            if event.sort == "op" and "shapes" in more:
                arguments |= {"Input Dims": more["shapes"], "Input type": ["float"]}
            if event.sort == "collective" and more["op"]:
                arguments |= {"Collective name": more["op"], "In msg nelems": more["size"] // 4, "dtype": "Float"}
                arguments |= {"Group size": self.world_size, "Process Group Name": "0"}
            stream = {"kernel": 7, "copy": 7, "collective": 20}.get(event.sort)
            if stream:
                arguments |= {"stream": stream, "device": 0} | ({"bytes": 1 << 24} if event.sort == "copy" else {})
            yield {
                "ph": "X",
                "cat": categories.get(event.sort, "gpu_memcpy" if event.sort == "copy" else "kernel"),
                "name": event.name,
                "pid": 0 if stream else 4242,
                "tid": stream or 4242,
                "ts": event.start,
                "dur": event.duration,
                "args": arguments,
            }

    def kineto_text(self, indent=1):
        head = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": "Paper GPU"}]}
        job = {"distributedInfo": {"backend": "nccl", "rank": self.rank, "world_size": self.world_size}}
        rest = {"baseTimeNanoseconds": EPOCH * 1000, "traceEvents": list(self.kineto_events()), "traceName": "paper"}
        return json.dumps(head | job | rest, indent=indent)

    def write_kineto(self, folder, suffix=".json"):
        folder.mkdir(parents=True, exist_ok=True)
        path, data = folder / f"worker{self.rank}.pt.trace{suffix}", self.kineto_text().encode()
        path.write_bytes(gzip.compress(data, 1) if suffix.endswith("gz") else data)
        return path

    def _ascend_name(self, event):
        if event.sort == "collective":
            return f"hcom_{ {'allreduce': 'allReduce'}.get(event.more['op'], event.more['op']) }__586_{event.link}_1"
        known = {"launch": "Node@launch", "sync": "AscendCL@aclrtSynchronizeStream", "copy": "MEMCPY_ASYNC"}
        return event.name if "@op" in event.name else known.get(event.sort, event.name)

    def _ascend_folder(self, folder):
        output = folder / f"host_{self.rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
        output.mkdir(parents=True)
        (output.parent / f"profiler_info_{self.rank}.json").write_text(json.dumps({"rank_id": self.rank}))
        (output.parent / "profiler_metadata.json").write_text(
            json.dumps({"distributed_args": {"world_size": self.world_size}})
        )
        return output

    def write_ascend(self, folder, *, timeline=True):
        output = self._ascend_folder(folder)
        processes = {"Python": 1, "CANN": 2, "Ascend Hardware": 3, "HCCL": 4, "Overlap Analysis": 5}
        homes = {"op": 1, "range": 1, "launch": 2, "sync": 2, "kernel": 3, "copy": 3, "collective": 4}
        entries, rows = [], []
        for event in self.events:
            pid, more, name = homes[event.sort], event.more, self._ascend_name(event)
            where = {"pid": pid, "tid": 77 if pid < 3 else 2, "ts": stamp(event.start)}
            arguments = {"connection_id": event.link} if event.link else {"Sequence number": more.get("sequence") or -1}
            if pid == 3:
                arguments["Task Type"] = more.get("core", "AI_CORE") if event.sort == "kernel" else "SDMA_SQE"
            if pid == 4:
                arguments |= {"count": more["size"] // 4, "data_type": "FP32"}
                entries.append({"name": "Notify Wait", **where, "pid": 3, "dur": event.duration, "ph": "X"})
                entries[-1]["args"] = {"Task Type": "Notify Wait"}
            entries.append({"name": name, **where, "dur": event.duration, "args": arguments, "ph": "X"})
            entries[-1] |= {"cat": "cpu_op"} if pid == 1 else {}
            if event.caller:
                flow = {"name": "torch_to_npu", "cat": "async_npu", "id": event.link}
                entries.append(flow | {"ph": "s", "pid": 1, "tid": 77, "ts": stamp(event.caller.start)})
                entries.append(flow | {"ph": "f"} | where)
                entries.append({"name": "Computing", **where, "pid": 5, "dur": event.duration, "ph": "X"})
            if event.sort in ("kernel", "collective"):
                core = "COMMUNICATION" if pid == 4 else more.get("core", "AI_CORE")
                sort = more.get("type", re.sub(r"_.*", "", name))
                rows.append([event.step, 2, name, sort, core, stamp(event.start) + "\t", event.duration])
                rows[-1] += [0, '"64,64;64"', more.get("dtype", "FLOAT"), more.get("mac", 0.85), 0.5]
        entries += [
            {"name": "process_name", "pid": pid, "args": {"name": n}, "ph": "M"} for n, pid in processes.items()
        ]
        if timeline:
            (output / "trace_view.json").write_text(json.dumps(entries))
        rows.sort(key=lambda row: row[5])
        reach = None
        for row in rows:
            start = float(row[5][8:])
            row[7], reach = max(start - (reach or start), 0), max(reach or 0, start + row[6])
        titles = "Step Id,Stream ID,Name,Type,Accelerator Core,Start Time(us),Duration(us),Wait Time(us),Input Shapes"
        with open(output / "kernel_details.csv", "w", newline="") as file:
            csv.writer(file).writerows(
                [[*titles.split(","), "Input Data Types", "aic_mac_ratio", "aic_mte2_ratio"], *rows]
            )
        return output

    def write_ascend_database(self, folder):
        output, strings = self._ascend_folder(folder), {}
        tables = {
            "PYTORCH_API(startNs TEXT, endNs TEXT, globalTid, name, type, connectionId, sequenceNumber, "
            "inputShapes, inputDtypes, callchainId)": (host := []),
            "CANN_API(startNs, endNs, globalTid, name, connectionId)": (runtime := []),
            "CONNECTION_IDS(id, connectionId)": (connections := []),
            "TASK(startNs, endNs, streamId, connectionId, globalTaskId, taskType)": (tasks := []),
            "COMPUTE_TASK_INFO(globalTaskId, name, inputShapes, inputDataTypes, inputFormats, opType, taskType)": (
                kernels := []
            ),
            "TASK_PMU_INFO(globalTaskId, name, value)": (metrics := []),
            "COMMUNICATION_OP(startNs, endNs, connectionId, opName, groupName, dataType, count)": (collectives := []),
            "ENUM_HCCL_DATA_TYPE(id, name)": [(4, "FP32")],
            "RANK_DEVICE_MAP(rankId, deviceId)": [(self.rank, 0)],
        }

        def text(value):
            return strings.setdefault(value, len(strings))

        for event in self.events:
            start = EPOCH * 1000 + round(event.start * 1000)
            times, more, link = (start, start + round(event.duration * 1000)), event.more, event.link
            name, thread = text(self._ascend_name(event).rpartition("@")[2] if link else event.name), (9 << 32) + 77
            if event.sort in ("op", "range"):
                host.append((*times, thread, name, 50001, id(event), more.get("sequence"), None, None, None))
            elif event.sort in ("launch", "sync"):
                runtime.append((*times, thread, name, link or -1))
            elif event.sort == "collective":
                collectives.append((*times, link, name, text("group"), 4, more["size"] // 4))
            else:
                tasks.append((*times, 2, link, link, name if event.sort == "copy" else text("KERNEL_AICORE")))
            if event.sort == "kernel":
                described = (
                    '"64,64;64"',
                    more.get("dtype", "FLOAT"),
                    "ND",
                    more.get("type", event.name.partition("_")[0]),
                )
                kernels.append((link, name, *map(text, described), text(more.get("core", "AI_CORE"))))
                metrics += [(link, text("aic_mac_ratio"), more.get("mac", 0.85)), (link, text("aic_mte2_ratio"), 0.5)]
            if event.caller:
                connections.append((id(event.caller), link))
        tables["STRING_IDS(id, value)"] = [(number, value) for value, number in strings.items()]
        with contextlib.closing(sqlite3.connect(output / f"ascend_pytorch_profiler_{self.rank}.db")) as database:
            for table, rows in tables.items():
                database.execute(f"CREATE TABLE {table}")
                marks = ",".join("?" * (table.count(",") + 1))
                database.executemany(f"INSERT INTO {table.partition('(')[0]} VALUES ({marks})", rows)
            database.commit()
        return output


def stamp(moment):
    nanoseconds = EPOCH * 1000 + round(moment * 1000)
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03}"


def healthy(rank=0, world_size=1, steps=4, time=500, kernel=NCCL):
    """The device is always fed, and all but the last bucket of gradients is reduced under the backward pass."""
    job = Rank(rank, world_size)
    for _ in job.steps(steps):
        job.layers(time=time)

        def reduce(layer):
            if world_size > 1 and layer % 5 == 0:
                job.collective(250, kernel=kernel, op="allreduce" if kernel == NCCL else "", waits=False)

        job.backward(after_each=reduce)
        job.join()
        with job.inside("Optimizer.step#AdamW.step"):
            job.op("aten::_fused_adamw_", 400)
        job.sync()
    return job


def codes(analysis, *severities):
    return [finding.code for finding in analysis.findings if finding.severity in (severities or ("error", "warning"))]
