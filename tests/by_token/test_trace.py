"""What the token trace stores, what it must not store, and its arithmetic."""

import itertools
import stat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainprobe
from tests.by_token import jobs
from tests.runs import steps
from trainprobe.collect.backends.pytorch.record.by_token import tracer
from trainprobe.collect.backends.pytorch.record.by_token.models import digests_of
from trainprobe.collect.record.sequences import Segment, Sequences
from trainprobe.store.folder import Folder
from trainprobe.store.run.token_trace import read_trace


def trained_on(sequences, **settings):
    return jobs.Job(jobs.model_of(layers=1, **settings), lambda *_: sequences)


def test_equal_tokens_leave_nothing_equal_and_another_key_other_hashes(record, tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINPROBE_TOKEN_KEY")
    runs = [record(trained_on([[77] * 60])) for _ in range(2)]
    assert stat.S_IMODE((tmp_path / "cache/token-key").stat().st_mode) == 0o600
    monkeypatch.setenv("TRAINPROBE_TOKEN_KEY", "another secret")
    runs.append(record(trained_on([[77] * 60])))
    first, again, other = (read_trace(Folder(str(run / "rank0"))).passes[0] for run in runs)
    assert first.tokens["key"].tolist() == again.tokens["key"].tolist()
    assert len({*first.tokens["key"], *other.tokens["key"]}) == 120
    assert first.header.points[0].module == "model.embed_tokens"
    embeddings = first.sketches[:, 0] / np.linalg.norm(first.sketches[:, 0], axis=1, keepdims=True)
    assert np.abs(embeddings @ embeddings.T)[np.triu_indices(60, 1)].mean() < 0.4  # random directions give 0.29
    key = (tmp_path / "cache/token-key").read_bytes()
    assert not [
        path for path in runs[0].rglob("*.*") if key in path.read_bytes() or key.hex().encode() in path.read_bytes()
    ]


def test_a_large_job_that_does_not_generate_is_not_traced(record, tmp_path, monkeypatch):
    monkeypatch.delenv("TRAINPROBE_TOKEN_KEY")
    run = record(trained_on([[5] * 8], vocab_size=20_000))
    assert not read_trace(Folder(str(run / "rank0"))).passes and not (tmp_path / "cache").exists()


@pytest.mark.acceptance
def test_of_a_large_generation_some_sequences_are_traced(record, monkeypatch):
    monkeypatch.setattr(tracer, "_SMALL_CELLS", 0)
    monkeypatch.setattr(tracer, "_GENERATED_CELLS", 0)
    job = jobs.Job(jobs.model_of(), score=jobs.packed, prompts=lambda step: jobs.prompts_of(step, [5, 9] * 8), steps=2)
    result = trainprobe.compare(record(job), by_token=True)
    assert (result.verdict, result.compared["sequences"], result.compared["is_sample"]) == ("match", 8, True)


@pytest.mark.acceptance
def test_an_error_in_the_tracing_ends_neither_the_job_nor_the_recording(record, monkeypatch):
    alone = jobs.Job(jobs.model_of(), steps=2)()
    monkeypatch.setattr(tracer.heads, "logit_rows", lambda *_: 1 / 0)
    run = record(jobs.Job(jobs.model_of(), steps=2))
    result = trainprobe.compare(run, by_token=True)
    assert (record.result, steps(run), result.verdict) == (alone, [0, 1], "inconclusive")
    assert "ZeroDivisionError" in result.findings[0].message


@given(st.integers(0, 2**31), st.integers(1, 19), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_digests_add_up_over_parts_and_change_with_one_element(seed, cut, dtype):
    weight = torch.randn(20, 12, generator=torch.Generator().manual_seed(seed))
    place, own = [torch.float32, torch.bfloat16, torch.float16].index(dtype), weight.to(dtype, copy=True)
    assert torch.equal(digests_of(own), digests_of(own[:cut].T) + digests_of(own[cut:]))
    assert digests_of(own)[place] == digests_of(weight)[place]
    own.view(torch.int16)[cut, 0] += 1
    assert digests_of(own)[place] != digests_of(weight)[place]


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=9), min_size=1, max_size=5),
    st.randoms(use_true_random=False),
)
def test_any_schedule_gives_each_sure_token_the_hash_of_its_prefix(texts, random):
    """With few token values, sequences of one length often draw the same one."""
    sequences, fed = Sequences(b"key", itertools.count()), [0] * len(texts)
    wanted = [sequences.whole(Segment([], text, None, 0, 0)).states for text in texts]
    is_lost = False
    while running := [n for n, text in enumerate(texts) if fed[n] < len(text)]:
        running = random.sample(running, random.randint(1, len(running)))
        parts = [texts[n][fed[n] : fed[n] + (1 if fed[n] else 2)] for n in running]
        segments = [Segment([], part, None, 0, fed[n]) for n, part in zip(running, parts, strict=True)]
        links = sequences.link(segments, 1, None, may_be_joined=False)
        is_lost |= any(
            link.is_unsure and link.states[0] != wanted[n][fed[n]] for n, link in zip(running, links, strict=True)
        )
        if is_lost:
            return
        for n, link in zip(running, links, strict=True):
            assert link.states == wanted[n][fed[n] : fed[n] + len(link.segment.tokens)]
            fed[n] += len(link.segment.tokens)
            link.sequence.sampled = texts[n][fed[n]] if fed[n] < len(texts[n]) else 4
