"""`selfcheck`: its verdicts on the healthy architectures, and its time in steps of the job."""

import argparse
import collections
import pathlib
import statistics
import tempfile
import time
import warnings

import torch

import trainprobe
from benchmarks.architectures import SEEN, UNSEEN, tf
from benchmarks.sweep import turn_dropout_on
from tests.suite import fused

_LENGTHS = (24, 15, 19)


def _shaped(form: str):
    """Pads or packs a language model's batch, as its collator would."""

    def change(kwargs):
        tokens = torch.cat([kwargs["input_ids"], kwargs["input_ids"][:1].flip(1)])
        if form == "packed":
            positions = torch.cat([torch.arange(length) for length in (7, 5, 12)]).expand(3, -1)
            return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
        real = torch.arange(24) < torch.tensor(_LENGTHS)[:, None]
        real = real.flip(1) if form == "left" else real
        inputs = {"input_ids": tokens * real, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}
        return inputs | ({"position_ids": (real.cumsum(1) - 1).clamp(min=0)} if form == "left" else {})

    return change


def check(name: str, dtype: torch.dtype, form: str, seed: int, path: pathlib.Path):
    """The result, and whether the model really has the fault. None where the model takes no such batch."""
    torch.manual_seed(seed)
    model, loss_of = (SEEN | UNSEEN)[name]()
    torch.nn.Module.to(model.train(), dtype)
    turn_dropout_on(model)
    kind = type(model).__name__
    if form in ("left", "packed") and "CausalLM" not in kind:
        return None
    if form == "right" and not kind.endswith(("LM", "BartForConditionalGeneration", "T5ForConditionalGeneration")):
        return None
    call = model if form in ("plain", "fused") else lambda **given: model(**_shaped(form)(given))
    parts = [part for part in fused.PARTS if form == "fused" and (part != "loss" or "LM" in kind)]
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.Generator().manual_seed(seed)
    patches = [patch for part in parts for patch in fused.patches(model, part)]
    with fused.rewritten(patches, hidden=False), trainprobe.selfcheck(path, overwrite=True):
        for _ in range(3):
            loss_of(call, generator, dtype).backward()
            optimizer.step()
            optimizer.zero_grad()
    result = trainprobe.explain_selfcheck(path)
    return result, result.verdict == "diverged" and form in ("left", "packed") and _really_leaks(model, form)


def _really_leaks(model: torch.nn.Module, form: str) -> bool:
    """Without trainprobe: the last 12 tokens of a row, or its 15 real ones, give other logits alone."""
    inputs = _shaped(form)({"input_ids": torch.randint(3, 200, (2, 24))})
    kept = 12 if form == "packed" else _LENGTHS[1]
    with torch.no_grad():
        among = model.float().eval()(**inputs).logits[1, -kept:]
        alone = model(input_ids=inputs["input_ids"][1:2, -kept:]).logits[0]
    return bool((among - alone).norm() > 0.01 * alone.norm())


def sweep(arguments: argparse.Namespace, folder: pathlib.Path) -> None:
    totals: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for name in arguments.names or SEEN | UNSEEN:
        for form in arguments.forms:
            for dtype in (torch.float32, torch.bfloat16):
                if (found := check(name, dtype, form, arguments.seed, folder)) is None:
                    continue
                result, is_real = found
                totals[form].update(["Jobs", "Real leak" if is_real else result.verdict])
                passed = [own["name"] for own in result.checks if own["status"] == "passed"]
                totals[form]["Checks held"] += len(passed)
                print(f"{name} {form} {dtype}: {result.verdict}; {' '.join(passed)}", flush=True)
                for finding in result.findings:
                    print(f"    {finding.module} {finding.file}:{finding.line}: {finding.message}", flush=True)
    columns = ("Jobs", "match", "inconclusive", "Real leak", "diverged", "Checks held")
    print("| Batch |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for form, counts in totals.items():
        print(f"| {form} |", " | ".join(str(counts[column]) for column in columns), "|")


def cost(arguments: argparse.Namespace, folder: pathlib.Path) -> None:
    """From the first step to the verdict, against the median of plain steps just before."""
    print("| Model | Step | `selfcheck` | In steps |\n|---|---|---|---|")
    for label, width, layers, length in (("Llama, 14 M", 384, 6, 128), ("Llama, 0.2 M", 64, 2, 24)):
        torch.manual_seed(0)
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=8 * width, num_attention_heads=4, **sizes))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def step(model=model, optimizer=optimizer, length=length):
            start, tokens = time.perf_counter(), torch.randint(3, model.config.vocab_size, (4, length))
            real = torch.arange(length) < torch.tensor([length, length // 2, length - 3, length])[:, None]
            model(input_ids=tokens * real, attention_mask=real, labels=tokens.masked_fill(~real, -100)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return time.perf_counter() - start

        pairs = []
        for _ in range(3):
            plain, start = statistics.median(step() for _ in range(5)), time.perf_counter()
            with trainprobe.selfcheck(folder, overwrite=True):
                while True:
                    step()
            assert trainprobe.explain_selfcheck(folder).verdict == "match"
            pairs.append((plain, time.perf_counter() - start))
        plain, checked = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {label} | {plain:.3f} s | {checked:.2f} s | {checked / plain:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("sweep", "cost"))
    parser.add_argument("names", nargs="*", help="architectures (default: all)")
    parser.add_argument("--forms", nargs="+", default=["plain", "fused", "right", "left", "packed"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        {"sweep": sweep, "cost": cost}[arguments.part](arguments, pathlib.Path(scratch) / "run")


if __name__ == "__main__":
    main()
