"""The graph, in a browser."""

import itertools
import json

import pytest
import torch
import torch.distributed as dist

import trainprobe
from tests.runs import Lambda, cli, fit, mlp
from tests.suite.faults import FAULTS
from tests.suite.healthy import HEALTHY
from tests.suite.scoring import Recordings, healthy_error
from tests.utilisation.models import language_model
from tests.viewer.browser import address, button, click, painted, press, region, rows, search, settled, tip
from trainprobe.viewer.answers.graph import Flag
from trainprobe.viewer.call_tree import PHASES
from trainprobe.viewer.site import Site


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
    assert address(settled(page))["phase"] == "optimizer" and "node" not in address(page)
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


def test_the_origin_of_a_nan_is_the_call_that_overflow_names(view):
    page = view("masked")
    assert names(page, ".origin") == ["mul"] and names(page, ".rounding") == ["full", "triu", "add", "mul"]
    assert "11 NaN" in chosen(page)[1].text_content()
    plot = page.get_by_role("img", name="Largest magnitude")
    assert painted(plot, "error", 10, 12) and painted(plot, "inherited", 10, 12) and tip(plot, 0.8, 16)[-1] == "NaN"


def test_a_nan_that_is_older_than_the_recording_has_no_origin(view, samples):
    assert trainprobe.overflow(samples["poisoned"]).origin is None
    page = view("poisoned", at="#/findings")
    click(page.get_by_role("link", name="Graph").last)
    assert names(page, ".inherited") and not page.locator(".origin, .holds, button.primary").count()


@pytest.mark.parametrize("target", ["unscaled", "masked"])
def test_an_error_after_the_origin_is_inherited(view, target):
    page = view("scaled", target)
    assert {"mul", "softmax", "matmul"} <= {*names(page, ".inherited")} and not page.locator(".rounding").count()
    assert "inherited" in search(page, "softmax").locator(".panel .chip").inner_text()
    if target == "masked":
        assert tip(page.get_by_role("img", name="Relative error"), 0.8, 16)[-1] == "NaN"


def test_a_module_inherits_from_a_call_that_only_the_benchmark_makes(tmp_path):
    for name, function in (("a", lambda x: x.tanh() + 1), ("b", torch.tanh)):
        with trainprobe.record(tmp_path / name):
            fit(mlp(Lambda(function)), 1)
    graph = Site([str(tmp_path / "a"), str(tmp_path / "b")]).ask("graph", rank=0, step=0, phase="forward")
    differing = [flags for flags, error in zip(graph["flags"], graph["error"], strict=True) if error]
    assert differing and all(flags & Flag.INHERITS for flags in differing)


def test_a_graph_has_the_name_of_the_run_that_holds_it(view):
    page = view("poisoned", "light", at="#/graph")
    assert page.locator(".heads span").first.inner_text() == "poisoned"
    assert "in poisoned" in press(page, "0").locator("li", has_text="already holds").inner_text()


def twice(folder, job):
    for name in ("a", "b"):
        with trainprobe.record(folder / name, steps="0"):
            job()
    return folder / "a", folder / "b"


def llama():
    model, loss_of = language_model("llama")
    model.gradient_checkpointing_enable()
    loss_of().backward()


def wrapped():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fit(torch.nn.parallel.DistributedDataParallel(mlp()), 1)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("job", [llama, wrapped])
def test_identical_runs_are_paired_throughout(view, tmp_path, job, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    runs = twice(tmp_path, job)
    assert cli("compare", *runs, "-o", tmp_path / "out")[0] == 0
    assert "only in" not in (tmp_path / "out/calls.csv").read_text()
    page = view(*runs)
    for phase in ("Forward", "Backward"):
        assert names(button(page, phase)) and "unpaired" not in page.locator(".picture").text_content()
        assert not page.locator(".lone").count()


def test_a_search_is_a_step_back_and_the_module_stays_from_step_to_step(view):
    page = search(view("bench", "ported"), "cross_entropy")
    page.get_by_label("Step").select_option("1")
    assert chosen(settled(page))[0]["operator"].endswith("cross_entropy") and address(page)["step"] == "1"
    page.go_back()
    assert address(settled(page))["step"] == "0"
    page.go_back()
    assert chosen(settled(page))[0]["module"] == "blocks.0.mlp.act"


def test_a_follower_shows_all_its_faults(view, samples):
    runs = samples["followed"] / "bench", samples["followed"] / "target"
    page, faults = view(*runs), trainprobe.compare(*runs).faults
    links = region(page, "Faults").get_by_role("link")
    assert links.locator("code").all_text_contents() == [fault.module for fault in faults] and len(faults) == 3
    assert (chosen(page)[0]["module"], address(page)["phase"]) == ("layers.1.mlp.act", "backward")
    click(links.filter(has_text="layer_norm"))
    assert sorted(names(page, ".origin")) == ["gelu", "layer_norm"]
    # An error ends where the follower takes the leader's tensor.
    assert "down" in names(page, ".inherited") and {"attention", "head"} <= {*names(page, ".rounding")}


def test_a_match_says_so_and_how_sharp_it_is(view, samples):
    page, result = view("bench", "bench"), trainprobe.compare(samples["bench"], samples["bench"]).sharpness
    assert page.get_by_role("status").first.inner_text() == "The runs match."
    assert chosen(search(page, "gelu"))[0]["detects"].startswith("errors from")
    worst = rows(region(press(page, "Escape", "0"), "How sharp the comparison is"))[0]
    assert worst["module"] == (result["worst_module"] or "(model)")
    assert float(worst["smallest error"]) == pytest.approx(result["worst"], rel=0.01)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return Recordings(tmp_path_factory.mktemp("suite"))


@pytest.mark.acceptance
@pytest.mark.parametrize("name", HEALTHY)
def test_each_healthy_pair_shows_only_rounding_and_a_run_pairs_with_itself(view, recordings, name):
    bench, target = map(recordings.of, HEALTHY[name])
    assert_agrees_with_json(view(bench, target), bench, target)
    both = Flag.IN_BENCH | Flag.IN_TARGET
    for other, phase in itertools.product((bench, target), PHASES):
        site = Site([str(other), str(target)])
        flags = site.ask("graph", rank=0, step=site.ask("overview")["recorded"]["0"][-1], phase=phase)["flags"]
        assert not any(own & (Flag.ORIGIN | Flag.INHERITS | Flag.UNEXPLAINED) for own in flags), phase
        assert other != target or all(own & both == both for own in flags), phase


def assert_agrees_with_json(page, *runs):
    result = json.loads(cli("compare", *runs, "--json")[1])
    shown = page.evaluate("fetch('api/overview').then((reply) => reply.json())")
    own = [finding for finding in shown["findings"] if finding["source"] in ("compare", "config_check")]
    assert shown["comparison"]["verdict"] == result["verdict"]
    assert sorted(finding["message"] for finding in own) == sorted(f["message"] for f in result["findings"])
    if origin := result["origin"]:
        facts, panel = chosen(page)
        assert facts.get("module", "") == origin["module"] or origin["phase"] in ("weight", "optimizer")
        assert origin["op"] in facts["operator"] and panel.locator(".chip").inner_text() == "origin"
        assert (address(page)["step"], address(page)["rank"]) == (str(origin["step"]), str(origin["rank"]))
    else:
        assert not page.locator(".origin, .holds, .inherited, .unexplained").count()


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [name for name in FAULTS if name != "subtle-convolution"])
def test_it_opens_on_each_planted_fault(view, recordings, name):
    fault = FAULTS[name]
    target = fault.target(healthy_error(fault, recordings) if fault.times else 0.0)
    runs = recordings.of(fault.bench), recordings.of(target)
    facts, panel = chosen(page := view(*runs))
    assert_agrees_with_json(page, *runs)
    assert fault.op in facts["operator"] and fault.source in panel.text_content()
    assert panel.locator(".chip").inner_text() == "origin" and address(page)["step"] == str(fault.step)
