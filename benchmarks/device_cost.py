"""The cost of recording on one device: `cpu`, `cuda` or `npu`. Prints a Markdown table.

The kinds of step take turns in one process. On the simulated device, run it with `tests/simulated` on the path and with
`--small`: there kernels take the host's time, so only counts and memory say anything about a real one.
"""

import argparse
import contextlib
import gc
import json
import pathlib
import statistics
import sys
import tempfile
import time

import torch
import transformers

import trainprobe
from trainprobe import devices
from trainprobe.collect.backends.pytorch.fingerprints.fused import fused_on
from trainprobe.collect.backends.pytorch.fingerprints.table import Fingerprints

MIB = 1 << 20
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 256, "num_attention_heads": 2}
SMALL = TINY | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}


class Flat(torch.nn.Module):
    """As ZeRO and FSDP keep their weights."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.shard = torch.nn.Parameter(torch.randn(size, dtype=torch.bfloat16))

    def forward(self) -> torch.Tensor:
        return self.shard[:4096].float().sum()


class Bench:
    def __init__(self, device: str, scratch: pathlib.Path) -> None:
        devices.by_type(device).import_plugin()
        self.device, self.module = torch.empty(0, device=device).device, getattr(torch, device)
        self.simulation = sys.modules.get("torch_npu.simulation") if device == "npu" else None
        self._runs = (scratch / str(number) for number in range(1_000_000))

    def timed(self, work) -> float:
        self.module.synchronize()
        start = time.perf_counter()
        work()
        self.module.synchronize()
        return time.perf_counter() - start

    def llama(self, sizes: dict, tokens: tuple[int, int], dtype: torch.dtype):
        """Its training step."""
        torch.manual_seed(0)
        with self.device:
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False)).to(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        batch = torch.randint(sizes["vocab_size"], tokens).to(self.device)

        def step():
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        return step

    def recorded(self, step, measure, rounds: int) -> tuple[list[tuple[float, float]], int]:
        """A plain and a recorded step of each round, and the calls in a step. A recording's first step is left out."""
        pairs = []
        for run in (next(self._runs) for _ in range(rounds)):
            plain = measure(step)
            with trainprobe.record(run, steps="0-1"):
                step()
                pairs.append((plain, measure(step)))
        return pairs, json.loads((run / "rank0" / "step1" / "step.json").read_text())["calls"]

    def host_time(self, rounds: int) -> str:
        pairs, calls = self.recorded(self.llama(TINY, (1, 16), torch.float32), self.timed, rounds)
        return f"{statistics.median(own - plain for plain, own in pairs) / calls * 1e6:.0f} µs ({calls:,} calls)"

    def kernels(self, sizes: dict, tokens: tuple[int, int], dtype: torch.dtype) -> str:
        def launched(step):
            before = self.simulation.counts()["kernels"]
            step()
            return self.simulation.counts()["kernels"] - before

        ((plain, recorded),), _ = self.recorded(self.llama(sizes, tokens, dtype), launched, 1)
        return f"{recorded / plain:.1f} ({recorded:,}, {plain:,})"

    def reads(self, dtype: torch.dtype, rounds: int) -> str:
        tensor = torch.randn(8192, 4096).to(self.device, dtype)

        def fingerprint():
            table = Fingerprints()
            table.collect([table.add(tensor) for _ in range(4)])

        def read():
            for _ in range(4):
                tensor.sum()

        return f"{statistics.median(self.timed(fingerprint) / self.timed(read) for _ in range(rounds)):.1f}"

    def flat_shard(self, size: int) -> str:
        model = Flat(size).to(self.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            model().backward()
            optimizer.step()
            optimizer.zero_grad()

        def measured(around) -> tuple[float, int, int]:
            if has_memory:
                self.module.reset_peak_memory_stats()
            with around:
                seconds = self.timed(step)
            if not has_memory:
                return seconds, 0, 0
            return seconds, self.module.max_memory_allocated(), self.module.memory_allocated()

        has_memory = self.device.type != "cpu"
        gc.collect()
        plain, recorded = measured(contextlib.nullcontext()), measured(trainprobe.record(next(self._runs), steps="0"))
        seconds, peak, left = (own - other for own, other in zip(recorded, plain, strict=True))
        return f"{seconds:.2f} s" + f", {peak / MIB:.1f} MiB, {left:,} bytes" * has_memory

    def training(self, sizes: dict, tokens: tuple[int, int], rounds: int) -> dict[str, str]:
        step = self.llama(sizes, tokens, torch.bfloat16)
        pairs, _ = self.recorded(step, self.timed, rounds)
        monitored = []
        for _ in range(rounds):
            plain = sum(self.timed(step) for _ in range(10))
            with trainprobe.monitor(next(self._runs), recordings=0):
                step()  # it collects the configuration
                monitored.append(sum(self.timed(step) for _ in range(10)) / plain)
        return {
            "Plain step": f"{statistics.median(plain for plain, _ in pairs):.3g} s",
            "Recorded step / plain step": f"{statistics.median(own / plain for plain, own in pairs):.2f}",
            "Monitored step / plain step": f"{statistics.median(monitored):.3f}",
        }

    def way(self) -> str:
        problem = fused_on(self.device).problem
        return f"portable, since Triton gave {problem.partition(':')[0]}" if problem else "Triton"


def measure(bench: Bench, *, is_small: bool):
    """Labels and figures, as they are measured."""
    is_host, rounds = bench.device.type == "cpu", 3 if is_small else 9
    if not is_host:
        yield "Fingerprints", bench.way()
    yield "Host time added for each recorded call", bench.host_time(rounds if is_small else 25)
    if bench.simulation:
        yield "Kernels, recorded / plain: width 32 in float32", bench.kernels(TINY, (1, 16), torch.float32)
        yield "The same: width 256 in bfloat16, 512 tokens", bench.kernels(SMALL, (4, 128), torch.bfloat16)
    else:
        for dtype in (torch.float32, torch.bfloat16):
            yield f"Fingerprint of 32M elements / `sum`, in {str(dtype)[6:]}", bench.reads(dtype, rounds)
    for size in (1, 4) if is_small else (4, 16) if is_host else (64, 256):
        label = "time" if is_host else "time, peak memory, memory afterwards"
        yield f"Added by recording a flat shard of {size}M elements: {label}", bench.flat_shard(size * MIB)
    if not is_host:
        sizes, tokens, name = (TINY, (1, 16), "width 32") if is_small else (LLAMA_1B, (4, 2048), "1B, 8,192 tokens")
        for label, figure in bench.training(sizes, tokens, 1 if is_small else 3).items():
            yield f"{label}: Llama in bfloat16, {name}", figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true", help="for the simulated device, or one with under 40 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"| | {arguments.device} |\n|---|---|")
        for label, figure in measure(Bench(arguments.device, pathlib.Path(scratch)), is_small=arguments.small):
            print(f"| {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
