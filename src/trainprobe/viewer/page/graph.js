// The model in tiers, coloured by what was found.

import { ask, isAvailable } from "./api.js";
import { fill, h, legend, px, select, tabs } from "./dom.js";
import { linkTo } from "./findings.js";
import { count, error, number } from "./format.js";
import { Flag, Graph, ORIGINS } from "./graph-model.js";
import { describer } from "./graph-node.js";
import { geometry, picture } from "./graph-picture.js";
import { plot } from "./plot.js";
import { among, go, note, remember, whole } from "./route.js";
import { load } from "./shell.js";

const PHASES = [["forward", "Forward"], ["backward", "Backward"], ["optimizer", "Optimizer"]];
const MODES = { error: "Error", nan: "NaN and Inf", precheck: "Pre-check" };
const MODE_OF_SOURCE = { compare: "error", overflow: "nan", precheck: "precheck" };
const LEGENDS = {
  error: [["origin", "error"], ["inherited", "inherited"], ["rounding", "accent"], ["not explained", "unexplained"], ["only in one run", "lone"]],
  nan: [["origin", "error"], ["holds NaN", "inherited"], ["holds Inf (normal in masks)", "accent"]],
  precheck: [["wrong", "error"], ["doubtful", "inherited"], ["passed", "good"]],
};
const DOT_COLOURS = { plain: "faint", rounding: "accent", inherited: "inherited", passed: "good", unexplained: "unexplained", origin: "error" };

/** The finding's own place comes first, in whichever phase it is. Without one, the worst finding's rank and step. */
async function open({ overview, params, finding }) {
  const near = finding ?? overview.findings.find((own) => own.view === "graph" && own.severity === "error");
  const rank = among(params.rank ?? near?.rank, Object.keys(overview.recorded).map(Number));
  const query = { rank, step: among(params.step ?? near?.step, overview.recorded[rank]) };
  query.phase = among(params.phase ?? finding?.evidence.phase, PHASES.map(([phase]) => phase));
  if (!isAvailable("graph", query)) query.phase = "forward";
  let columns = await ask("graph", query);
  const phase = (!params.phase && columns.found[finding?.number]?.[0]) || among(query.phase, columns.phases);
  if (phase && phase !== query.phase) columns = await ask("graph", Object.assign(query, { phase }));
  return [new Graph(columns), query];
}

function course(graph, mode, chosen, onPick) {
  const showsError = mode === "error" && graph.is_paired;
  const hasNan = (node) => graph.flags[node] & Flag.NAN || (mode === "nan" && graph.flags[node] & Flag.INF);
  const isOff = (node) => (showsError ? graph.error[node] < 0 || (graph.error[node] == null && hasNan(node)) : hasNan(node));
  const values = (showsError ? graph.error : graph.largest).map((value, node) => (isOff(node) ? Infinity : value));
  const known = graph.where((node) => values[node] != null && graph.calls[1][node] >= 0);
  // Between two layouts only modules are compared, and then the innermost stand for the calls.
  const nodes = known.filter((node, n) => !(known[n + 1] < graph.end[node]) || graph.flags[node] & ORIGINS[mode]);
  nodes.sort((a, b) => graph.calls[1][a] - graph.calls[1][b]);
  const series = Object.fromEntries(Object.entries(DOT_COLOURS).map(([tone, colour]) => [tone, { x: [], y: [], colour, style: "dots", radius: tone === "origin" ? 4.5 : 2.5 }]));
  nodes.forEach((node, place) => {
    const own = series[graph.tone([node], mode)[0]] ?? series.plain;
    own.x.push(place);
    own.y.push(values[node]);
  });
  const offWord = (node) => (graph.flags[node] & Flag.NAN ? "NaN" : graph.flags[node] & Flag.INF ? "Inf" : "differs");
  const offWords = new Set(nodes.filter(isOff).map(offWord));
  const title = `${showsError ? "Relative error" : "Largest magnitude"} of each call, in order of execution`;
  const canvas = plot({
    label: title,
    height: 128,
    log: true,
    series: Object.values(series),
    aboveAll: ["NaN", "Inf"].filter((word) => offWords.has(word)).join(", ") || (offWords.size > 0 && "differs"),
    marks: () => [nodes.findIndex((node) => node >= chosen() && node < graph.end[chosen()])].filter((x) => x >= 0).map((x) => ({ x, colour: "muted" })),
    describe: ({ x, y }, n) => [graph.text("module", nodes[x[n]]), graph.text("op", nodes[x[n]]), y[n] === Infinity ? offWord(nodes[x[n]]) : (showsError ? error : number)(y[n])],
    onPick: ({ x }, n) => onPick(nodes[x[n]]),
  });
  const isShown = ([, colour]) => (colour === "lone" ? graph.is_paired : colour !== "unexplained" || graph.held.some((own) => own & Flag.UNEXPLAINED));
  return [h("div.course", h("div.between", h("h2", title), legend(LEGENDS[mode].filter(isShown))), canvas), canvas];
}

/** In a follower each fault shows by itself, so all are listed, whatever their phase, step and rank. */
function faultsOf({ findings, comparison }, shown) {
  const faults = [...findings.entries()].filter(([, own]) => own.source === "compare" && own.severity === "error");
  const item = ([index, own]) => h("a.button", { href: linkTo(own, index), title: own.message, "aria-current": own === shown && "true" },
    h("code", own.module || "(model)"), h("small", [own.op?.split(".").at(-1), own.evidence.phase, error(own.evidence.error || null)].filter(Boolean).join(" · ")));
  return comparison?.followed && faults.length > 1 && h("section.faults", { "aria-label": "Faults" }, h("h2", count(faults.length, "fault")), faults.map(item));
}

export async function show(context) {
  const { root, overview, params, finding, keys, whenShown, signal } = context;
  const [graph, query] = await open(context);
  const holds = (flags) => graph.held.some((own) => own & flags);
  const modes = Object.keys(MODES).filter((mode) => ({ error: graph.is_paired || holds(Flag.ORIGIN), nan: true, precheck: holds(Flag.PASSED | ORIGINS.precheck) })[mode]);
  const mode = among(params.colour ?? MODE_OF_SOURCE[finding?.source], modes);
  const origins = graph.where((node) => graph.flags[node] & ORIGINS[mode]);
  const [foundIn, found] = graph.found[finding?.number] ?? [];
  let chosen = whole(params.node, graph.find(params.at) ?? (foundIn === query.phase ? found : null) ?? origins[0] ?? -1);
  let rows = [];
  const describe = describer(graph, query, overview.comparison?.floors ?? {});
  const [heads, stage, panel] = [h("div.heads"), h("div"), h("aside.panel", { "aria-label": "Node" })];
  const scroller = h("div.tiers", { role: "tree", tabindex: 0, "aria-label": "Model" }, heads, stage);
  const [chart, canvas] = course(graph, mode, () => chosen, jump);

  function draw() {
    const shape = geometry(graph, scroller.clientWidth);
    const names = shape.sides.map((side) => h("span", { style: px({ left: shape.lefts[side], width: shape.column }) }, graph.is_paired && h("small", side ? "target" : "benchmark"), overview.holders.graph.at(side - 2)));
    const measure = graph.is_paired && mode === "error" ? "error" : "largest";
    fill(heads, h("div", { style: px({ width: shape.width }) }, names, h("span", { style: px({ left: shape.column, width: 96 }) }, h("small", measure))));
    rows = graph.rows();
    fill(stage, picture(graph, rows, shape, mode, chosen, press));
  }

  function choose(node, block = "nearest") {
    chosen = node;
    note({ ...query, node, at: null });
    draw();
    canvas.paint();
    const element = [...stage.querySelectorAll("[aria-selected=true]")].at(-1);
    element?.scrollIntoView({ block, inline: "nearest" });
    scroller.setAttribute("aria-activedescendant", element?.id ?? "");
    return load(panel, () => describe(node, mode));
  }

  function jump(node) {
    graph.reveal(node);
    return choose(node, "center");
  }

  function press({ type, node, members }) {
    if (type === "more") return jump(node);
    if (type === "fold") members.forEach((member) => graph.unfolded.add(member));
    if (type === "closed") graph.opened.add(node);
    if (type === "open") graph.opened.delete(node);
    graph.unfolded.add(node);
    choose(node);
  }

  const rowOf = () => rows.find((row) => row.node === chosen);
  const after = (nodes) => nodes.find((node) => node > chosen) ?? nodes[0];
  const toOrigin = () => origins.length && jump(after(origins));

  function move(by) {
    const stops = rows.filter((row) => row.type !== "end");
    const row = stops[stops.indexOf(rowOf()) + by] ?? stops[0];
    if (row && (rowOf() !== stops.at(-1) || by < 0)) (row.type === "more" ? jump : choose)(row.node);
  }

  const tally = h("output");
  function search(event) {
    if (event.key !== "Enter") return;
    const wanted = event.target.value.trim().toLowerCase();
    const fits = graph.strings.map((text) => text.toLowerCase().includes(wanted));
    const matches = graph.where((node) => fits[graph.label[node]] || fits[graph.op[node]] || (!graph.isLeaf(node) && fits[graph.module[node]] && !fits[graph.module[graph.parent[node]]]));
    const next = event.shiftKey ? (matches.findLast((node) => node < chosen) ?? matches.at(-1)) : after(matches);
    fill(tally, matches.length ? `${matches.indexOf(next) + 1} of ${matches.length}` : "no match");
    if (matches.length && next !== chosen) remember();
    if (matches.length) jump(next);
  }

  const change = (changes) => go({ ...query, node: null, at: changes.phase ? null : graph.keyOf(chosen), ...changes });
  const faults = faultsOf(overview, finding);
  if (faults) root.append(faults);
  root.append(
    h("div.toolbar",
      context.pickers,
      tabs("Phase", PHASES.filter(([phase]) => graph.phases.includes(phase)), query.phase, (phase) => change({ phase })),
      select("Step", overview.recorded[query.rank], query.step, (step) => change({ step })),
      select("Rank", Object.keys(overview.recorded), query.rank, (rank) => change({ rank })),
      select("Colour", modes.map((own) => [own, MODES[own]]), mode, (colour) => go({ colour })),
      h("span.spacer"),
      tally,
      h("input", { type: "search", placeholder: "Find a module or operator", "aria-label": "Search", onkeydown: search }),
      origins.length > 0 && h("button.primary", { onclick: toOrigin }, mode === "precheck" ? "Next failure" : "Jump to origin")),
    h("div.split", h("div.column", chart, scroller), panel));
  keys({
    ArrowDown: () => move(1),
    ArrowUp: () => move(-1),
    ArrowRight: () => ["closed", "fold"].includes(rowOf()?.type) && press(rowOf()),
    ArrowLeft: () => (rowOf()?.type === "open" ? press(rowOf()) : graph.parent[chosen] >= 0 && choose(graph.parent[chosen])),
    Enter: () => rowOf() && press(rowOf()),
    o: toOrigin,
  });
  whenShown(() => {
    // The model and its stack of layers are opened, since one closed box says nothing.
    const biggest = (nodes) => nodes.reduce((a, b) => (graph.end[b] - b > graph.end[a] - a ? b : a), nodes[0]);
    for (let node = biggest(graph.children(-1)); graph.end[node] - node > graph.size / 3; node = biggest(graph.children(node))) graph.opened.add(node);
    if (faults) origins.forEach((node) => graph.reveal(node));
    addEventListener("resize", draw, { signal });
    if (chosen in graph.parent) return jump(chosen);
    draw();
    fill(panel, h("p.hint", "Choose a node to see its tensors, arguments and source."));
  });
}
