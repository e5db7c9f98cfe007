"""The reader of MindRecord files and the order of samples, against the real MindSpore."""

import importlib.util
import json
import os
import pickle
import shutil
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.train.mindrecords import deal, in_mindspore, read, write
from trainprobe.errors import TrainprobeError
from trainprobe.formats.mindrecord import MindRecords, find_files
from trainprobe.train.data.mindspore_order import shuffled_order

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mindspore"), reason="needs MindSpore")

PAGE = 1 << 15
FILES = {
    "pages": ["pages.mindrecord"],
    "shards": ["set.mindrecord0", "set.mindrecord1", "set.mindrecord2"],
    "files": ["set.mindrecord2", "pages.mindrecord", "set.mindrecord0"],
    "lone integers": ["integers.mindrecord"],
    "lone floats": ["floats.mindrecord"],
    "scalars": ["12.mindrecord"],
    "empty shard": ["few.mindrecord0", "few.mindrecord1", "few.mindrecord2"],
}
# Kind, size, seed, shuffle, shards, epochs. From 46,341 and 65,536 samples on, each swap has a number of its own.
ORDERS = [
    *(
        (kind, size, seed, shuffle, shards, 2)
        for kind in ("records", "generator")
        for size, seed in ((2, 42), (12, 0), (1001, 2**32 - 2))
        for shuffle in (False, True)
        for shards in (1, 3)
    ),
    ("records", 46_341, 42, True, 1, 1),
    ("generator", 65_536, 42, True, 1, 1),
]


def mixed_rows(count, seed):
    random = np.random.default_rng(seed)

    def integers(dtype, size):  # of every width
        limits = np.iinfo(dtype)
        values = random.integers(limits.min, limits.max, size, dtype)
        return values >> random.integers(0, limits.bits, size, dtype)

    return [
        {
            "tokens": integers(np.int32, random.integers(1, 200)),
            "pairs": integers(np.int64, (random.integers(1, 9), 2)),
            "mask": random.random(7, np.float32),
            "weights": random.random(3),
            "bytes": b"x" * (1 + number % 5),
            "text": "é" * (number % 300),
            "small": integers(np.int32, 1)[0],
            "large": integers(np.int64, 1)[0],
            "single": np.float32(random.random()),
            "double": np.float64(random.random()),
        }
        for number in range(count)
    ]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The files, and what MindSpore makes of them."""
    folder = tmp_path_factory.mktemp("records")
    data_sets = {
        "pages": (mixed_rows(400, 0), 1, PAGE, 7),
        "set": (mixed_rows(500, 1), 3, PAGE, 100),
        "few": (mixed_rows(2, 2), 3, PAGE),
        "small": (mixed_rows(3, 3), 1, PAGE),
        "integers": ([{"tokens": row["tokens"]} for row in mixed_rows(300, 4)], 1, PAGE, 1),
        "floats": ([{"mask": row["mask"]} for row in mixed_rows(5, 5)],),
    }
    for size in {size for kind, size, *_ in ORDERS if kind == "records"}:
        data_sets[size] = ([{"id": number} for number in np.arange(size)],)
    calls = [(write, f"{folder}/{name}.mindrecord", *arguments) for name, arguments in data_sets.items()]
    calls += [(read, [f"{folder}/{name}" for name in names]) for names in FILES.values()]
    calls += [
        (deal, [f"{folder}/{size}.mindrecord"] if kind == "records" else size, *rest) for kind, size, *rest in ORDERS
    ]
    results = dict(zip([*FILES, *ORDERS], in_mindspore(calls)[len(data_sets) :], strict=True))
    for index in folder.glob("*.db"):
        index.unlink()
    return types.SimpleNamespace(folder=folder, results=results, small=(folder / "small.mindrecord").read_bytes())


@pytest.mark.parametrize("case", FILES)
def test_rows_are_mindspores(real, case):
    names, rows = real.results[case]
    records = pickle.loads(pickle.dumps(MindRecords([str(real.folder / name) for name in FILES[case]])))
    assert (records.columns, len(records)) == (names, len(rows))
    numeric = [name for name in names if name not in ("bytes", "text")]
    for index in np.random.default_rng(0).permutation(len(rows)):
        row = records.row(index, numeric)
        assert list(row) == numeric
        for name, value in row.items():
            np.testing.assert_array_equal(value, rows[index][name], strict=True)
    with pytest.raises(IndexError):
        records.row(len(rows), numeric)


@pytest.mark.parametrize("case", ORDERS, ids=str)
def test_order_is_mindspores(real, case):
    kind, size, seed, shuffle, shards, epochs = case
    order = shuffled_order(kind, size, seed, shards) if shuffle else np.arange(size)
    dealt = np.resize(order, (-(-size // shards), shards)).T
    assert [[shard] * epochs for shard in dealt.tolist()] == real.results[case]


def test_a_shard_stands_for_its_set_unless_several_are_named(real, tmp_path):
    shards = [str(real.folder / name) for name in FILES["shards"]]
    assert find_files([shards[1]]) == find_files([str(real.folder / "set.mindrecord")]) == shards
    assert find_files([shards[2], shards[0]]) == [shards[2], shards[0]]
    renamed = shutil.copy(shards[1], str(tmp_path / "renamed"))
    assert find_files([renamed]) == [renamed]


def test_a_folder_gives_shards_only_if_it_has_no_whole_file(tmp_path):
    with pytest.raises(TrainprobeError, match=r"holds no \.mindrecord file; "):
        find_files([str(tmp_path)])
    for name in ("x.mindrecord1", "x.mindrecord0", "x.mindrecord0.db"):
        (tmp_path / name).touch()
    assert find_files([str(tmp_path)]) == [f"{tmp_path}/x.mindrecord0", f"{tmp_path}/x.mindrecord1"]
    (tmp_path / "below").mkdir()
    for name in ("below/a", "c", "b", "d"):
        (tmp_path / f"{name}.mindrecord").touch()
    listed = [f"{tmp_path}/{name}" for name in os.listdir(tmp_path) if name.endswith(".mindrecord")]
    assert find_files([str(tmp_path)]) == [*listed, f"{tmp_path}/below/a.mindrecord"]


def read_all(path):
    records = MindRecords(find_files([str(path)]))
    numeric = [name for name in records.columns if name not in ("bytes", "text")]
    return [records.row(index, numeric) for index in range(len(records))]


def header_of(data):
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def with_header(data, header):
    text = json.dumps(header).encode()
    return (len(text).to_bytes(8, "little") + text).ljust(PAGE, b"\0") + data[PAGE:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "cannot read .*: No such file"),
        (lambda data: b"", "is not a MindRecord file"),
        (lambda data: b'{"text": "a line of JSON"}\n', "is not a MindRecord file"),
        (lambda data: b"\xff" * 8 + data[8:], "is not a MindRecord file"),
        (lambda data: b"\x93" * 100 + b"AES-GCMENCRYPT", "is encrypted"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: with_header(data, header_of(data) | {"version": "2.0"}), "has MindRecord version '2.0'"),
        (lambda data: with_header(data, header_of(data) | {"header_size": 1 << 60}), "is damaged in its header"),
        (lambda data: data[:PAGE] + bytes(len(data) - PAGE), "is damaged near row 0"),
    ],
)
def test_a_bad_file_is_one_line(real, tmp_path, damage, message):
    path = tmp_path / "bad.mindrecord"
    if damage:
        path.write_bytes(damage(real.small))
    with pytest.raises(TrainprobeError, match=rf"^.*{message}.*; .+\Z"):
        read_all(path)


def test_columns_must_be_numbers_and_the_same_in_all_files(real):
    paths = [str(real.folder / name) for name in ("small.mindrecord", "floats.mindrecord")]
    with pytest.raises(TrainprobeError, match="has other columns than"):
        MindRecords(paths)
    for name in ("text", "absent"):
        with pytest.raises(TrainprobeError, match=f"no column of numbers named '{name}'; .*: double, large, mask"):
            MindRecords(paths[:1]).row(0, [name])


@settings(max_examples=300)
@given(data=st.data())
def test_corrupt_bytes_give_rows_or_one_line(real, data):
    content, header = bytearray(real.small), header_of(real.small)
    used = [(0, 8 + content[0] + 256 * content[1])]
    used += [(PAGE * (1 + page["page_id"]), page["page_size"]) for page in header["page"]]
    for start, size in data.draw(st.lists(st.sampled_from(used), min_size=1, max_size=3)):
        place = start + data.draw(st.integers(0, size - 1))
        content[place] = data.draw(st.integers(0, 255) | st.sampled_from(b"-.09e"))
    path = real.folder / "corrupt.mindrecord0"
    path.write_bytes(content)
    try:
        read_all(path)
    except TrainprobeError as error:
        assert "\n" not in str(error)
