"""Scripts, YAML and JSON, as people save them."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.analysis.config.items.values import meaning
from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.documents import document_settings
from trainprobe.formats.settings.files import read_files

CLEAN = {
    "a.sh": (
        'LR=1e-4 # 学习率 誠\nARGS="\n  --lr $LR \\\n  --bf16\n"\npython t.py $ARGS \\\n  --n 2\n',
        {"program": "t.py", "lr": "1e-4", "bf16": True, "n": "2"},
    ),
    "a.yaml": (
        "# 学习率\nopt:\n  lr: 1e-4 # 誠\n  betas:\n    - 0.9\n    - 0.95\nbf16: yes\n",
        {"opt.lr": "1e-4", "opt.betas": ["0.9", "0.95"], "bf16": True},
    ),
    "a.json": ('{\n  "opt": {"lr": 1e-4},\n  "layers": [{"n": 2}]\n}\n', {"opt.lr": 1e-4, "layers.0.n": 2}),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gbk": lambda text: text.encode("gbk"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "tab-indents": lambda text: text.replace("  ", "\t").encode(),
    "tabs-between": lambda text: text.replace(": ", ":\t").replace(" #", "\t#").replace("yes", "yes\t").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


def read(path):
    return {setting.name: setting.value for setting in read_files([str(path)], Redactor()).settings}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_as_a_clean_one(name, form, tmp_path):
    path = tmp_path / (name.upper() if form == "crlf" else name)
    path.write_bytes(SAVED[form](CLEAN[name][0]))
    assert read(path) == CLEAN[name][1]


@pytest.mark.parametrize("name", CLEAN)
def test_an_empty_file_is_reported(name, tmp_path):
    (tmp_path / name).touch()
    assert [s.unresolved for s in read_files([str(tmp_path / name)], Redactor()).settings] == ["it holds no settings"]


def settings(text, name="a.yaml"):
    return {setting.name: setting.value for setting in document_settings(text, name)}


def test_yaml_anchors_are_followed_and_tags_stay_text(tmp_path):
    text = "base: &b {x: 1, y: 2}\nrun:\n  <<: *b\n  y: 3\n"
    text += f"f: !!python/object/apply:os.mkdir [{tmp_path}/made]\nr: !ref a\n"
    found = settings(text)
    assert (found["run.x"], found["run.y"], found["r"]) == ("1", "3", "!ref a")
    assert not (tmp_path / "made").exists()


def test_json_may_have_comments_and_trailing_commas():
    assert settings('{\n // why\n "a": "http://x", // so\n "b": true,\n}', "a.json") == {"a": "http://x", "b": True}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "x", "not a shell script or a config"),
        ("a.yaml", "a: 1\n b: [", "a.yaml:2 cannot be parsed"),
        ("a.yaml", "just words", "holds no"),
        ("a.yaml", "a:\n    b:\n\tc: 1\n", "tabs and spaces"),
        ("a.yaml", BOMB, "past the limit"),
        ("a.yaml", "a: &a [*a]", "past the limit"),
        ("a.json", "[" * 50_000, "past the limit"),
        ("a.sh", "\0\1", "not a text file"),
        ("a.sh", "#" * (3 << 20), "larger than 2 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(TrainprobeError, match=message):
        read(tmp_path / name)


SCALARS = (
    st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.booleans()
    | st.none()
    | st.text("abc/ ", min_size=1)
)
TREES = st.recursive(
    SCALARS | st.lists(SCALARS, max_size=3),
    lambda inner: st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
)


@given(st.dictionaries(st.text("abc", min_size=1), TREES, min_size=1, max_size=3))
def test_yaml_and_json_of_one_tree_mean_the_same(tree):
    readings = settings(yaml.safe_dump(tree)), settings(json.dumps(tree), "a.json")
    first, second = ({name: meaning(value) for name, value in found.items()} for found in readings)
    assert first == second
