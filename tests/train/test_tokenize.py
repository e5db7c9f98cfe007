import gzip
import json
import os

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from tests.runs import cli
from trainprobe.train.data.indexed import TokenFile

ROWS = '{"text": "one two"}\n{"id": 2, "text": "zwölf\\n二"}\n'


def documents(prefix):
    file = TokenFile(str(prefix))
    return [file.document(number).tolist() for number in range(len(file.lengths))]


def tokenized(folder, name, content, *options):
    (folder / name).write_bytes(content)
    code, _, err = cli("tokenize", folder / name, "-o", folder / "out", "--tokenizer", "bytes", *options)
    assert code == 0, err
    assert all(document[-1] == 256 for document in documents(folder / "out"))
    return [bytes(document[:-1]).decode() for document in documents(folder / "out")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", ROWS.encode()),
        ("A.JSONL", ("\ufeff" + ROWS.replace("\n", "\r\n\r\n").replace("text", "Text") + '{"text": null}').encode()),
        ("a.json", ROWS.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(ROWS.encode())),
        ("a.txt", "\ufeff\r\none two\r\n \r\n\r\nzwölf\r\n二".encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert tokenized(tmp_path, name, content) == ["one two", "zwölf\n二"]


@pytest.mark.parametrize(("unit", "expected"), [("line", ["a", "b", "c"]), ("file", ["a\nb\n\nc"])])
def test_what_a_document_is(tmp_path, unit, expected):
    assert tokenized(tmp_path, "a.txt", b"a\nb\n\nc\n", "--documents", unit) == expected


@given(st.lists(st.text().filter(str.strip), min_size=1, max_size=4), st.booleans())
def test_any_text_comes_back(tmp_path_factory, texts, is_ascii):
    rows = "\n".join(json.dumps({"body": text}, ensure_ascii=is_ascii) for text in texts)
    assert tokenized(tmp_path_factory.mktemp("text"), "a.jsonl", rows.encode(), "--json-key", "body") == texts


def test_a_hugging_face_tokenizer_and_its_end_token(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1, "two": 70000, "</s>": 3}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(1)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text(ROWS, "utf-8")
    words = ["tokenize", tmp_path / "a.jsonl", "-o", tmp_path / "out", "--tokenizer", tmp_path]
    assert "give its id as `eod`" in cli(*words)[2]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert "vocab_size: 70001" in cli(*words)[1]
    assert documents(tmp_path / "out") == [[1, 70000, 3], [0, 0, 3]]
    assert "add --overwrite" in cli(*words)[2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", ROWS.encode() + b'{"text": "cut', "a.jsonl:3 is not JSON"),
        ("a.jsonl", b'{"content": "x"}', "(its keys are ['content']); name the key with `--json-key`"),
        ("a.jsonl", b"[" * 100_000, "is not JSON"),
        ("a.txt", b"fine\ncaf\xe9", "a.txt:2 is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"x" * 99)[:-9], "cannot read"),
        ("a.txt", b"\n\n", "there is no text"),
    ],
    ids=range(6),
)
def test_bad_input_is_one_line_and_keeps_the_old_output(tmp_path, name, content, message):
    tokenized(tmp_path, "good.txt", b"a")
    (tmp_path / name).write_bytes(content)
    code, _, err = cli("tokenize", tmp_path / name, "-o", tmp_path / "out", "--tokenizer", "bytes", "--overwrite")
    assert code == 2 and message in err and err.count("\n") == 1
    assert documents(tmp_path / "out") == [[97, 256]] and len(list(tmp_path.iterdir())) == 4


def test_rows_and_files_without_text_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n\n{"text": null}\n{"text": " "}\n{"text": "two"}\n')
    (tmp_path / "b.txt").write_text("\n")
    code, out, _ = cli(
        "tokenize", tmp_path / "a.jsonl", tmp_path / "b.txt", "--tokenizer", "bytes", "-o", tmp_path / "o"
    )
    assert code == 0 and "in 2 documents" in out and "3 row(s) or file(s) without text" in out and "a.jsonl:3" in out


@pytest.mark.parametrize("failing", range(5))
def test_the_old_output_stays_until_the_new_one_is_whole(tmp_path, monkeypatch, failing):
    words = ["tokenize", tmp_path / "a.jsonl", "--tokenizer", "bytes", "-o", tmp_path / "out/o", "--overwrite"]
    (tmp_path / "a.jsonl").write_text('{"text": "old"}\n')
    assert cli(*words)[0] == 0
    before, real, moves = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}, os.replace, iter(range(9))

    def replace(source, target):
        if next(moves) == failing:
            raise OSError(5, "Input/output error")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    (tmp_path / "a.jsonl").write_text('{"text": "newer"}\n' + "{" * (failing == 4))
    assert cli(*words)[0] == 2
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before
