"""The graph, in a browser."""

import pytest

import trainprobe
from tests.suite.faults import FAULTS
from tests.suite.scoring import Recordings, healthy_error
from tests.viewer.browser import address, button, click, painted, press, search, settled, tip


def names(page, kind="", side="target"):
    return page.locator(f"[role=treeitem][data-side={side}]{kind} .name").all_text_contents()


def chosen(page):
    panel = page.get_by_role("complementary", name="Node")
    facts = panel.locator("> .facts")
    return dict(zip(*(facts.locator(tag).all_text_contents() for tag in ("dt", "dd")), strict=True)), panel


def test_it_opens_on_the_origin_with_its_tensors_arguments_and_source(view, samples):
    page = view("bench", "ported")
    origin = trainprobe.compare(samples["bench"], samples["ported"]).origin
    facts, panel = chosen(page)
    assert (
        address(page)["view"] == "graph" and "the argument approximate is tanh" in page.locator(".banner").inner_text()
    )
    assert (facts["module"], facts["operator"]) == ("blocks.0.mlp.act", "torch.nn.functional.gelu")
    assert float(facts["error"]) == pytest.approx(origin["error"], rel=0.05)
    for text in ("none in the benchmark, tanh in the target", "train.py:37", "self.act(self.up(x))", "[4, 64, 384]"):
        assert text in panel.text_content()
    assert names(page, ".origin") == names(page, ".origin", "bench") == ["gelu"]
    assert {"down", "head"} <= {*names(page, ".inherited")} and {"up", "attention"} <= {*names(page, ".plain")}
    plot = page.get_by_role("img", name="Relative error")
    assert painted(plot, "error") and painted(plot, "inherited")
    assert tip(plot, 70, 0.8)[-1] == "0" and float(tip(plot, 0.6, 0.3)[-1]) > 1e-6


def test_layers_fold_modules_open_and_data_flows(view):
    page = view("bench", "ported")
    assert names(page, ".fold") == ["blocks.1–2"]
    # Of the arrows at the first residual sum, two arrive and two leave.
    click(page.locator("[data-side=target].leaf", has_text="add").nth(1))
    assert page.locator(".flow.near").count() == 2 * 4
    click(page.locator("[data-side=target].fold"))
    assert names(page, ".fold") == [] and {"blocks.1", "blocks.2"} <= {*names(page, ".closed")}
    press(page, "ArrowRight", "ArrowDown")
    assert chosen(page)[0]["module"] == "blocks.1.attention_norm"
    press(page, "ArrowLeft", "ArrowLeft")
    assert chosen(page)[0]["module"] == "blocks.1" and "blocks.1" in names(page, ".closed")
    assert chosen(press(page, "o"))[0]["module"] == "blocks.1.mlp.act"


def test_search_unpaired_calls_phases_and_addresses(view):
    page = search(view("bench", "ported"), "std")
    assert "std" in names(page, ".lone") and "std" not in names(page, side="bench")
    assert "only in the target" in chosen(page)[1].text_content()
    page.get_by_label("Step").select_option("1")
    search(button(settled(page), "Backward"), "scaled_dot")
    assert page.locator("output").inner_text() == "1 of 3" and chosen(page)[0]["module"] == "blocks.2.attention"
    before = chosen(page)[1].text_content()
    page.reload()
    assert chosen(settled(page))[1].text_content() == before
    assert (address(page)["step"], address(page)["phase"]) == ("1", "backward")
    search(button(page, "Optimizer"), "AdamW")
    assert chosen(page)[0]["operator"] == "torch.optim.AdamW.step"
    page.go_back()
    assert chosen(settled(page))[1].text_content() == before


def test_a_healthy_pair_shows_no_fault(view):
    page = view("bench", "bench")
    assert address(page)["view"] == "graph" and "blocks.0–2" in names(page)
    assert not page.locator(".banner, .origin, .holds, .inherited, .lone, .count").count()
    assert "The runs match" in press(page, "0").locator("main").inner_text()


def test_nan_and_the_precheck_colour_the_same_graph(view):
    page = view("nan")
    assert names(page, ".origin") == ["sqrt"] and "NaN" in chosen(page)[1].text_content()
    assert "head" in names(page, ".inherited") and "up" in names(page, ".plain")
    page = view("prechecked")
    assert names(page, ".origin") == ["gelu"] and {"square", "mean"} <= {*names(page, ".passed")}


def test_two_layouts_are_coloured_at_their_modules(view):
    page = view("bench", "accumulated")
    assert names(page, ".origin") == ["act"] and float(chosen(page)[0]["error"]) > 1e-5


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return Recordings(tmp_path_factory.mktemp("suite"))


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [name for name in FAULTS if name != "subtle-convolution"])
def test_it_opens_on_each_planted_fault(view, recordings, name):
    fault = FAULTS[name]
    target = fault.target(healthy_error(fault, recordings) if fault.times else 0.0)
    facts, panel = chosen(page := view(recordings.of(fault.bench), recordings.of(target)))
    assert fault.op in facts["operator"] and fault.source in panel.text_content()
    assert panel.locator(".chip").inner_text() == "origin" and address(page)["step"] == str(fault.step)
