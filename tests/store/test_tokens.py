"""No token can be read back from a run, and a wrong one is still found."""

import base64
import json
import re
import stat
import zipfile

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import trainprobe
from tests.runs import calls, place, tensors
from trainprobe.api import config_checker
from trainprobe.numerics import fingerprint, marginals, onebit

TEXT = list(
    b"Patient 4711 was told on Friday that the results of the second scan are worse than those of the first. " * 9
)


def twin(tokens):
    """Other tokens with the same bits. What is stored of the two may differ only where it cannot be undone."""
    letters = np.arange(64, 128)
    by_bit = [letters[onebit.code(letters) == bit] for bit in (0, 1)]
    return [int(by_bit[int(onebit.code(np.array(token)))][place % 20]) for place, token in enumerate(tokens)]


class Language(torch.nn.Module):
    def __init__(self, look_up=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(256, 16), torch.nn.Linear(16, 256)
        self.look_up = look_up or (lambda model, ids: model.table(ids))

    def forward(self, ids):
        return self.head(self.look_up(self, ids))


def train(batch, model=None, before=lambda model: None):
    model = model or Language()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before(model)
    ids = batch()
    torch.nn.functional.cross_entropy(model(ids[..., :-1]).flatten(0, -2), ids[..., 1:].flatten()).backward()
    optimizer.step()


def stored_vectors(run):
    """Every list of numbers in a run, whatever holds it."""

    def walk(value):
        if isinstance(value, dict):
            yield from walk(list(value.values()))
        elif isinstance(value, list):
            if numbers := [item for item in value if isinstance(item, int | float)]:
                yield np.array(numbers, float)
            yield from (vector for item in value if not isinstance(item, int | float) for vector in walk(item))
        elif isinstance(value, str) and value[:1] == "{" and value[-1] == "}":
            yield from walk(json.loads(value))
        elif isinstance(value, str) and len(value) == 376:
            yield np.frombuffer(base64.b64decode(value), "<f4").astype(float)

    for path in run.rglob("*.*"):
        if path.suffix in (".json", ".parquet"):
            yield from walk(json.loads(path.read_text()) if path.suffix == ".json" else pq.read_table(path).to_pylist())


def holds(run, wanted):
    wanted = np.array(wanted, float)
    for vector in stored_vectors(run):
        if len(vector) >= len(wanted):
            windows = np.lib.stride_tricks.sliding_window_view(vector, len(wanted))
            if np.isclose(windows, wanted, rtol=1e-4, atol=0).all(1).any():
                return True
    return False


SHORT = TEXT[:20]
LOADED = torch.tensor(SHORT)


def one_by_one(ids):
    padded = torch.zeros(len(ids), dtype=torch.long)
    for position, token in enumerate(ids.tolist()):
        padded[position] = token
    return padded


REMADE = {
    "as they came": lambda ids: ids,
    "from a list": lambda ids: torch.tensor(ids.tolist()),
    "from nested lists": lambda ids: torch.as_tensor([ids.tolist()])[0],
    "three at a time": lambda ids: torch.cat([ids.new_tensor(part.tolist()) for part in ids.split(3)]),
    "as int32": lambda ids: ids.int(),
    "from numpy": lambda ids: torch.from_numpy(np.array(ids.tolist())),
    "written one by one": one_by_one,
    "sampled": lambda ids: (torch.eye(256)[ids] * 9 + 1).argmax(-1),
}
LOOK_UPS = {name: lambda model, ids, remake=remake: model.table(remake(ids)) for name, remake in REMADE.items()} | {
    "indexing": lambda model, ids: model.table.weight[ids],
    "a list of indices": lambda model, ids: model.table.weight[ids.tolist()],
    "one-hot": lambda model, ids: torch.nn.functional.one_hot(ids, 256).float() @ model.table.weight,
    "floats beside": lambda model, ids: model.table(ids) * (ids.float() != 0).unsqueeze(-1),
}


@pytest.mark.parametrize("name", LOOK_UPS)
def test_a_short_batch_is_not_in_a_run(record, name):
    runs = [record(train, lambda: LOADED, Language(LOOK_UPS[name])) for _ in range(2)]
    assert not holds(runs[0], SHORT[3:6])
    assert not [call for call in calls(runs[0]) if re.search(r"\b(80|116)\b", call["args"] + call["replay"])]
    assert trainprobe.compare(*runs).verdict == "match"


@pytest.mark.parametrize("collector", ["monitor", "pack", "module"])
def test_nor_is_it_in_what_the_other_collectors_store(tmp_path, collector):
    if collector == "pack":
        train(
            lambda: LOADED,
            before=lambda model: trainprobe.ConfigChecker(model, output_zip_path=str(tmp_path / "a.zip")),
        )
        config_checker._hooks["pytorch"].close()
        zipfile.ZipFile(tmp_path / "a.zip").extractall(tmp_path)
    else:
        with trainprobe.monitor(tmp_path) if collector == "monitor" else trainprobe.record(tmp_path, level="module"):
            train(lambda: LOADED)
    assert any(len(vector) == fingerprint.ROW for vector in stored_vectors(tmp_path))
    assert not holds(tmp_path, SHORT[1:5])
    assert not [path for path in tmp_path.rglob("*.json") if f'"max": {max(SHORT)}' in path.read_text()]


@pytest.mark.parametrize("shape", [(1, 12), (101,), (8, 12), (2, 200), (30, 30)])
def test_integers_leave_one_bit_each(record, shape):
    """So no system of equations over their sketches and marginals can give more."""
    found = []
    for text in (twin(TEXT), twin(TEXT[::-1])[::-1]):
        ids = torch.tensor(text[: np.prod(shape)]).reshape(shape)
        run = record(train, lambda ids=ids: ids)
        rows = {row["tensor"]: row for row in tensors(run) if row["dtype"] == "int64"}
        kept = pq.read_table(run / "rank0/step0/margins.parquet").to_pylist()
        stored = [(row["sketch"], row["norm"]) for row in rows.values()], [m for m in kept if m["tensor"] in rows]
        found.append((ids.tolist(), stored))
    assert found[0][0] != found[1][0] and found[0][1] == found[1][1]


def test_no_row_of_a_marginal_names_its_token(record):
    ids, model = torch.tensor(TEXT[:200]), Language()
    by_token = marginals.marginals_of(model.table.weight.detach().numpy())
    run = record(train, lambda: ids, model)
    assert holds(run, by_token.rows[:4])  # the table's own
    assert not holds(run, by_token.rows[TEXT[:4]]) and not holds(run, by_token.row_norms[TEXT[:4]])
    kept = {m["tensor"]: m["margins"] for m in pq.read_table(run / "rank0/step0/margins.parquet").to_pylist()}
    (of_logits,) = calls(run, phase="backward", kind="module", module="head")[0]["inputs"]
    assert np.isnan(kept[of_logits][:199]).all()


def decode(model, tokens):
    model(LOADED)
    for token in tokens:
        model(torch.tensor([token]))


def test_a_single_token_cannot_be_found_by_trying_each_digest(record):
    run = record(train, lambda: LOADED, None, lambda model: decode(model, b"yes"))
    row = np.zeros(fingerprint.ROW, np.float32)
    digests = [fingerprint.fingerprint_into(np.array([token]), np.inf, row) for token in b"yes"]
    salt = json.loads((run / "rank0/step0/step.json").read_text())["salt"]
    guesses = {*digests, *(onebit.hashed(d, *more) for d in digests for more in ((), (0,), (salt,)))}
    singles = [row for row in tensors(run) if (row["dtype"], row["shape"]) == ("int64", "1")]
    assert len(singles) == 3
    assert not guesses & {row["digest"] for row in singles} and {row["absmax"] for row in singles} == {64}
    assert not [call for call in calls(run) if any(str(token) in call["args"] + call["replay"] for token in b"yes")]


@pytest.mark.parametrize("length", [3, 8, 12, 40, 300])
def test_one_other_token_with_the_same_bit_is_still_found(record, length):
    ours, theirs = torch.tensor(TEXT[:length]), torch.tensor([TEXT[0], twin(TEXT)[1], *TEXT[2:length]])
    comparison = trainprobe.compare(record(train, lambda: ours), record(train, lambda: theirs))
    assert place(comparison, "phase") == ("input",)


def test_what_is_counted_from_masks_and_shapes_keeps_its_values(record):
    model = Language(lambda model, ids: (torch.arange(5, 9), (ids != 32).cumsum(0), model.table(ids))[2])
    run = record(train, lambda: LOADED, model)
    assert holds(run, [5, 6, 7, 8]) and holds(run, [6, 7, 7, 8])


@pytest.mark.parametrize("how", ["tensors", "precheck", "save_batch", "save"])
def test_a_run_that_keeps_data_says_so_and_is_private(tmp_path, capsys, how):
    run = tmp_path / "run"
    collectors = {
        "tensors": lambda: trainprobe.record(run, tensors=["*"]),
        "precheck": lambda: trainprobe.precheck(run),
        "save_batch": lambda: trainprobe.monitor(run, save_batch=True),
        "save": lambda: trainprobe.record(run),
    }
    with collectors[how]():
        train(lambda: (how == "save" and trainprobe.save("ids", LOADED), LOADED)[1])
    assert capsys.readouterr().err.count("from which the training data can be read") == 1
    assert stat.S_IMODE(run.stat().st_mode) == 0o700
    assert not [path for path in run.rglob("*.safetensors") if path.stat().st_mode & 0o077]


def test_a_plain_run_keeps_its_usual_permissions(record, capsys):
    run = record(train, lambda: LOADED)
    assert run.stat().st_mode == (run / "rank0").stat().st_mode and "training data" not in capsys.readouterr().err
