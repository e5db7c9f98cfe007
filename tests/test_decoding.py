"""Every reader gives the same text for the same bytes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.common.decoding import as_utf8, decode
from trainprobe.formats.settings.text import read_text
from trainprobe.migrate import text as migrated

SCRIPT = "torchrun --nproc_per_node 2 train.py --lr 1e-4\n" * 100


@pytest.mark.parametrize("around", ["", SCRIPT], ids=["alone", "in a script"])
@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("NAME=Müller", "cp1252"),
        ("OUT=/home/josé/données # “new”", "cp1252"),
        ("NAME=模型", "gbk"),
        ("lr: 1 # 预热步数", "gbk"),
        ("# 上下上 🚀", "utf-16"),
        ("# 上下上 🚀", "utf-32"),
        ("NAME=Müller", "utf-8-sig"),
        ("BM=é # coding", "utf-8"),
    ],
)
def test_a_file_is_read_as_it_was_saved(line, encoding, around, tmp_path):
    text = f"{around}{line}\n{around}"
    (tmp_path / "a.sh").write_bytes(data := text.encode(encoding))
    assert read_text(str(tmp_path / "a.sh")) == migrated.decode(data)[0] == text


@given(st.text().filter(lambda text: not text.startswith("\ufeff")))
def test_valid_utf8_stays_utf8(text):
    assert decode(f"a\n{text}".encode()) == f"a\n{text}"


@given(st.text(), st.sampled_from(["utf-16", "utf-32", "utf-8-sig"]), st.integers(4, 9))
def test_a_stream_may_be_cut_anywhere(text, encoding, size):
    data = text.encode(encoding)
    assert b"".join(as_utf8(data[start : start + size] for start in range(0, len(data), size))) == text.encode()


def test_a_broken_byte_in_a_log_changes_no_other_line():
    log = "训练 é\n".encode() + b"\xe2\x96\x80\xff\n" + "训练".encode()[:-1]
    assert decode(b"".join(as_utf8([log])).splitlines()[0]) == "训练 é"
