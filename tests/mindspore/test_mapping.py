"""The mapping file, and the pairing that is inferred between two PyTorch runs with other names."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import trainprobe
from tests.runs import ROOT, cli, codes, fit, place
from trainprobe.analysis.compare.align.mapping import Mapping, read_mapping


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right, self.act, self.out = nn.Linear(16, 24), nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 8)

    def forward(self, x):
        return self.out(self.act(self.left(x)) * self.right(x))


class Gate(nn.Module):
    def __init__(self, original):
        super().__init__()
        self.value, self.gate = original.right, nn.Sequential(original.left, original.act)

    def forward(self, x):
        return self.value(x) * self.gate(x)


def rebuilt():
    """The same model, nested, renamed and in another order."""
    original = Original()
    return nn.Sequential(Gate(original), nn.Identity(), original.out)


def test_a_rebuilt_model_pairs_up_and_its_pairing_can_be_saved(record, tmp_path):
    bench, target, saved = record(fit, Original()), record(fit, rebuilt()), tmp_path / "pairs.yaml"
    assert cli("compare", bench, target, "--save-mapping", saved)[0] == 0
    assert read_mapping(saved) == Mapping({"0.value": "right", "0.gate.0": "left", "0.gate.1": "act", "2": "out"})
    comparison = trainprobe.compare(bench, target, mapping=saved)
    assert (comparison.verdict, codes(comparison)) == ("match", [])


def test_findings_name_the_targets_modules(record):
    bench, other_form, other_weight, missing = record(fit, Original()), rebuilt(), rebuilt(), rebuilt()
    other_form[0].gate[1].approximate = "tanh"
    nn.init.normal_(other_weight[2].weight)
    del missing[0].gate[1]
    found = [trainprobe.compare(bench, record(fit, model)) for model in (other_form, other_weight, missing)]
    assert [place(comparison, "phase", "module") for comparison in found[:2]] == [
        ("forward", "0.gate.1"),
        ("weight", "2"),
    ]
    assert place(found[2], "module")[0] in dict(missing.named_modules())


def test_a_file_overrides_what_the_values_suggest(record, tmp_path):
    (stated := tmp_path / "pairs.yaml").write_text("version: 1\nmodules:\n  0.value: left\n  0.gate.0: right\n")
    comparison = trainprobe.compare(record(fit, Original()), record(fit, rebuilt()), mapping=stated)
    assert place(comparison, "phase", "module") == ("weight", "0.value")


def test_a_line_that_names_nothing_is_pointed_out(record, tmp_path):
    (stated := tmp_path / "pairs.yaml").write_text("version: 1\nmodules:\n  right: 0.value\n")
    comparison = trainprobe.compare(record(fit, Original()), record(fit, rebuilt()), mapping=stated)
    assert (comparison.verdict, codes(comparison)) == ("match", ["mapping-unused"])


def test_with_the_same_names_swapped_weights_are_a_fault(record):
    swapped = Original()
    swapped.left, swapped.right = swapped.right, swapped.left
    assert place(trainprobe.compare(record(fit, Original()), record(fit, swapped)), "phase", "module") == (
        "weight",
        "left",
    )


def test_the_longest_prefix_applies():
    mapping = Mapping({"": "model", "net.1": "h.0", "net.1.ffn": "mlp", "body": ""}, {"net.1.gamma": "h.0.weight"})
    names = ["net.1.ffn.up.weight", "net.1.gamma", "net.1.bias", "net.10", "body.head", "body", ""]
    expected = ["mlp.up.weight", "h.0.weight", "h.0.bias", "model.net.10", "head", "", "model"]
    assert list(map(pickle.loads(pickle.dumps(mapping)).bench_name, names)) == expected


NAMES = st.lists(
    st.text(st.characters(max_codepoint=0xD7FF), max_size=12) | st.sampled_from(["1.10", "null", "~", "no"]),
    unique=True,
)


@given(NAMES, NAMES)
def test_any_mapping_survives_its_file(tmp_path_factory, theirs, ours):
    mapping = Mapping(dict(zip(theirs, ours, strict=False)), dict(zip(ours, theirs, strict=False)))
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(mapping.to_text())
    assert read_mapping(path) == mapping


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("- a\n", "not a set of"),
        ("a: b\n", "has no `version`"),
        ("version: 2\n", "version 1 only"),
        ("version: 1\nmodule:\n  a: b\n", "unknown section 'module'"),
        ("version: 1\nmodules:\n  a: b\n  a: c\n", ":4: 'a' is given twice"),
        ("version: 1\nweights:\n  a: c\n  b: c\n", "two of the target's weights stand for 'c'"),
        ("version: 1\nmodules:\n  a:\n", "a name is missing"),
        ("version: 1\nmodules:\n  a: [b, c]\n", "a name is missing"),
        ("version: 1\nmodules: {a: b\n", "cannot be parsed"),
        ("version: 1\n---\nversion: 1\n", "several documents"),
    ],
)
def test_a_bad_file_gets_one_line(text, words, tmp_path):
    (path := tmp_path / "pairs.yaml").write_text(text)
    run = ROOT / "tests/store/version1/bench"
    code, _, err = cli("compare", run, run, "--mapping", path)
    assert code == 2 and words in err and len(err.splitlines()) == 1


class Deep(nn.Module):
    """So many unlike calls in a row that the error which they might honestly make is boundless."""

    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.weights, self.activation = nn.ParameterList(torch.randn(16, 16) for _ in range(12)), activation

    def forward(self, x):
        for weight in self.weights:
            x = self.activation(x, weight)
        return x


def test_a_small_difference_after_a_long_stretch_of_other_code_is_found(record):
    bench = record(fit, Deep(lambda x, weight: torch.einsum("ij,jk->ik", x, weight / 4).tanh()), 1)
    target = record(fit, Deep(lambda x, weight: torch.sigmoid(x @ (weight * 0.501)) * 2 - 1), 1)
    comparison = trainprobe.compare(bench, target)
    assert (comparison.verdict, codes(comparison)) == ("diverged", ["code-differs"])
