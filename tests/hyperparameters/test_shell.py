"""What a script launches, against real bash."""

import contextlib
import os
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.common.redaction import Redactor
from trainprobe.errors import TrainprobeError
from trainprobe.formats.settings.files import read_files
from trainprobe.formats.shell.interpreter import Interpreter


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    (folder / "torchrun").write_text('#!/bin/bash\nprintf "%s\\0" "$@" >> "$CALLS"\n')
    (folder / "torchrun").chmod(0o755)
    (folder / "common.sh").write_text('LR=3e-4\nSIZE=${1:-small}\nextra() { echo "--depth $(($1 * 2))"; }\n')
    (folder / "inner.sh").write_text('torchrun t.py --a "$1" --b "${SHARED:-no}" --c "${PRIVATE:-no}"\n')
    return folder


def both(folder, text):
    """The launcher's arguments as bash passes them, and as they are worked out."""
    script, calls = folder / "train.sh", folder / "calls"
    script.write_text(text)
    calls.write_text("")
    environment = {"PATH": f"{folder}:{os.defpath}", "CALLS": str(calls), "HOME": "/home/me", "GIVEN": "7"}
    subprocess.run(["bash", script], env=environment, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    shell = Interpreter(environment, Redactor({}))
    shell.assign("PWD", str(folder))
    shell.run_script(str(script), [])
    words = [word for launch in shell.launches for word in launch.words[1:]]
    return calls.read_text().split("\0")[:-1], [shell.unknowns.known(word) for word in words]


SCRIPTS = {
    "nested": 'A=1; B="${A}e-$A"; C=$B; N=C; torchrun t.py --lr $C --x ${!N} --given $GIVEN',
    "defaults": 'E=; torchrun t.py ${X:-a b} "${X:-a b}" ${E:-c} "${E-d}" ${GIVEN:+e} ${Y:=f} $Y "${Z:-"g h"}" ${1:-i}',
    "arithmetic": "A=8; B=$((A * 2)); let C=B+1; ((D = C % 5, A++)); declare -i E=2*3; E+=1\n"
    "torchrun t.py $(($B/3)) $((-7/2)) $C $D $A $E $[A+1] $((010 + 0x10)) $((2**10 > 5 ? 1 : 0)) $(expr $A \\* 2)",
    "append": 'A="--a 1"; A+=" --b 2"; A="$A --c"; torchrun t.py $A',
    "arrays": 'A=(--a 1 # why\n "--b 2"\n)\nA+=(--c "x y"); A[9]=z; E=(); declare -A M=([k]=v); M[j]=w\n'
    'torchrun t.py "${A[@]}" ${A[@]} "${A[*]}" ${#A[@]} ${A[1]} "${E[@]}" ${A[@]:1:2} ${M[k]}${M[j]} "$@"',
    "groups": "G=\"\n  --a 1 \\\n  --b '2'\n\"\nH='--c $G'\ntorchrun t.py $G \\\n  $H | tee /dev/null",
    "export": 'export A=1 B="2 3"; readonly C=$B; unset A; torchrun t.py --a=${A:-0} $C k.v="$B" +n=\'[1, 2]\'',
    "source": 'source "$(dirname "$0")/common.sh" big\ntorchrun t.py --lr $LR $SIZE $(extra 4)',
    "own-folder": 'D=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd); '
    ". $D/common.sh; torchrun t.py $D $(basename $0 .sh) `pwd`",
    "if": "A=2; if [ $A -gt 4 ]; then B=x; elif [[ $A == 2* && -z $U ]]; then B=y; else B=z; fi\n"
    '[ "$B" = y -a ! "$A" = 3 ] && C=1 || C=2; if ! (( A > 1 )); then D=1; else D=2; fi\n'
    "[[ v12 =~ ^v([0-9]+)$ ]] && E=${BASH_REMATCH[1]}; torchrun t.py $B $C $D $E",
    "case": 'M=7b\ncase $M in\n 1b|3b) L=1 ;;\n "7"*) L=2 ;&\n x) K=3 ;;\n *) L=9 ;;\nesac\ntorchrun t.py $L $K',
    "loops": 'for i in {1..3} $(seq 5 6); do [ $i = 2 ] && continue; A="$A $i"; done\n'
    "for ((j=0; j<9; j++)); do [ $j = 2 ] && break; B=$j; done; set -- a b c\n"
    "while [ $# -gt 1 ]; do C=$1; shift; done; torchrun t.py $B $C $1 x{a,b}",
    "function": 'X=1; go() { local X=$1; shift; torchrun t.py $X "$@"; return; torchrun no; }; go 2 "a b"; go $X',
    "patterns": "P=/a/b/c.tar.gz; torchrun t.py ${P##*/} ${P%.*} ${P%%.*} ${P#/a} ${P//\\//_} ${P/b/$GIVEN} ${P:3:3} "
    "${P: -2} ${#P} ${P^^} ~/x $'a\\tb' a\\ b \"a\\$b\\n\"",
    "eval": 'A=\'--a "x y"\'; CMD="torchrun t.py $A"; eval $CMD; $CMD; bash -c "$CMD"',
    "child-script": 'export SHARED=1; PRIVATE=2; bash inner.sh "a b"; PRIVATE=3 bash inner.sh c',
    "redirections": "nohup torchrun t.py --a 1 > /dev/null 2>&1 --b 2",
    "subshell": "A=1; (A=2); A=3 true; echo x | A=4; torchrun t.py $A",
    "comment-ends-the-command": "torchrun t.py --a 1 \\\n  # --b 2 \\\n  --c 3",
    "blank-line-ends-the-command": "torchrun t.py --a 1 \\\n\n  --c 3",
    "space-after-the-backslash": "torchrun t.py --a 1 \\ \n  --c 3",
    "backslash-at-the-end": "torchrun t.py --a 1#2 --b x\\\ny \\",
    "separators": 'L=a,,b; IFS=, ; A=($L); J="${A[*]}"; unset IFS; torchrun t.py "${A[@]}" $J',
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_arguments_are_those_that_bash_passes(name, folder):
    real, read = both(folder, SCRIPTS[name] + "\n")
    assert real and read == real


EXPRESSIONS = st.recursive(
    st.integers(0, 2**40).map(str) | st.sampled_from(["A", "$A", "B", "017"]),
    lambda inner: (
        st.builds(
            "{} {} {}".format, inner, st.sampled_from(["+", "-", "*", "/", "%", "<", "==", "&&", "||", "&", "^"]), inner
        )
        | st.builds("{}({})".format, st.sampled_from(["", "-", "!", "~"]), inner)
        | st.builds("({} ? {} : {})".format, inner, inner, inner)
    ),
)


@given(EXPRESSIONS)
def test_arithmetic_agrees_with_bash(folder, expression):
    real, read = both(folder, f"A=-7; B=A+1\ntorchrun $(( {expression} ))\n")
    assert read == (real or [None])


PIECES = [
    "$A",
    '"$A"',
    "${E}",
    '"$E"',
    "''",
    "x",
    " ",
    '"${L[@]}"',
    "${L[*]}",
    "${E:-p q}",
    "'$A'",
    "\\ ",
    "${A% *}",
    "{1,2}",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=6))
def test_word_splitting_agrees_with_bash(folder, pieces):
    line = "".join(pieces).replace("$Ax", "${A}x").replace("$A{", "${A}{")
    real, read = both(folder, f'A=" a  b "; E=; L=(c "d e")\ntorchrun first {line} last\n')
    assert read == real


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def settings(text):
        (tmp_path / "train.sh").write_text(text)
        found = read_files(["train.sh"], Redactor()).settings
        return {
            setting.name: "?" if setting.unresolved else setting.value for setting in found if setting.name != "program"
        }

    return settings


def test_every_form_of_argument_gets_its_name(read):
    text = "torchrun --standalone t.py c.txt --a=1 --flag --neg -1 --list 1 2 k.v=3 +n=4 -x y --a 5"
    expected = {"standalone": True, "argument 1": "c.txt", "a": "5", "flag": True, "neg": "-1", "list": ["1", "2"]}
    assert read(text) == {**expected, "k.v": "3", "n": "4", "x": "y"}


UNKNOWN = {
    "program-output": ("N=$(nvidia-smi -L | wc -l)\npython t.py --n $((N * 2)) --lr 1", {"n": "?", "lr": "1"}),
    "unset": ("python t.py --lr $NOT_SET --b 2 --c=$1 $MORE_ARGS", {"lr": "?", "b": "2", "c": "?"}),
    "branch": ("if grep -q x y; then L=1; K=3; else L=2; K=3; fi\npython t.py --l $L --k $K", {"l": "?", "k": "3"}),
    "optional-group": (
        'A="--a 1 --lr 1"\nif [ -d ckpt ]; then A="$A --lr 2 --load x"; fi\npython t.py $A --z',
        {"a": "1", "lr": "?", "load": "?", "$A": "?", "z": True},
    ),
    "guard": ("L=1\nif [ ! -f data.bin ]; then L=2; exit 1; fi\npython t.py --l $L", {"l": "1"}),
    "early-return": ("f() { L=1; probe && return; L=2; }\nf\npython t.py --l $L", {"l": "?"}),
    "loop": ("A=0; B=0\nwhile probe; do A=$B; B=1; done\npython t.py --a $A", {"a": "?"}),
    "retries": ("while true; do python t.py --a 1 && break; done", {"a": "1"}),
    "either-launch": ("if probe; then python t.py --a 1 --b 1; else python t.py --a 1 --b 2; fi", {"a": "1", "b": "?"}),
    "read": ("L=1\nread L\npython t.py --l $L --r $RANDOM", {"l": "?", "r": "?"}),
    "placeholder": ("D=<Specify path> #<or this>\npython t.py --d $D --a 1", {"d": "?", "a": "1"}),
    "missing-source": ("source gone.sh\npython t.py --a 1", {"a": "1", "script gone.sh": "?"}),
    "lost-options": ("python t.py --a 1 \\\n\n --b 2", {"a": "1", "the line that begins with --b": "?"}),
    "program-in-a-variable": ("P=$(which python)\n$P -m pkg.main a.b=1", {"a.b": "1"}),
    "own-launcher": ("mkdir -p x\nmy_launch --lr 1", {"lr": "1"}),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_what_cannot_be_known_is_unresolved_and_the_rest_is_kept(name, read):
    assert read(UNKNOWN[name][0]) == UNKNOWN[name][1]


def test_nothing_is_run(read, tmp_path):
    assert read("touch a; X=$(touch b) Y=`touch c`; echo > d; eval touch e; cat <(touch f)\npython t.py --x=$X") == {
        "x": "?"
    }
    assert os.listdir(tmp_path) == ["train.sh"]


def test_files_that_the_launch_names_or_the_script_writes_are_read(read, tmp_path):
    (tmp_path / "model.yaml").write_text("model:\n  depth: 4\n")
    (tmp_path / "vocab.json").write_text('{"the": 1}')
    text = 'B=8\ncat <<END > ds.json\n{"batch": $B, "when": "$(date)"}\nEND\n'
    text += "python t.py model.yaml --ds-config ds.json --vocab vocab.json"
    found = read(text)
    assert (found["model.depth"], found["batch"], found["when"], "the" in found) == ("4", 8, "?", False)


def test_the_training_command_is_told_from_the_others(read):
    found = read("python prepare.py --a 1 --b 2 --c 3\ntorchrun t.py --a 4\npip install x --upgrade")
    assert (found["a"], found["command 2: a"], "upgrade" in found) == ("4", "1", False)


def test_a_script_that_launches_nothing_gives_its_variables(read):
    assert read('LR=1e-4\nARGS="--a 1"') == {"LR": "1e-4", "a": "1"}


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "source train.sh",
        "A=x; while true; do A=$A$A; done",
        "while true; do while true; do :; done; done",
        "python t.py {1..999999999}",
        "python t.py " + "{a,b}" * 40,
        "X=" + "$(echo " * 3000 + ")" * 3000,
    ],
    ids=range(7),
)
def test_a_script_past_the_limits_is_refused(read, text):
    start = time.process_time()
    with pytest.raises(TrainprobeError, match="cannot be worked out"):
        read(text)
    assert time.process_time() - start < 30  # it would otherwise never end


FRAGMENTS = (
    "if then else fi for in do done case esac ;; ( ) { } [ ] [[ ]] $ ${ $( $(( )) ' \" ` \\ # = += A x 1 : "
    "- / && | < << > ; eval local python --a "
).split()


@given(st.lists(st.sampled_from([*FRAGMENTS, "\n", " ", " ", " "]), max_size=30))
def test_any_text_is_read_or_refused(folder, fragments):
    (folder / "any.sh").write_text("".join(fragments))
    with contextlib.suppress(TrainprobeError):
        assert all(setting.name for setting in read_files([str(folder / "any.sh")], Redactor()).settings)
