// Memory through a step and from step to step, and what is alive at the peak.

import { ask, isAvailable } from "./api.js";
import { card, figures, h, legend, select, tabs } from "./dom.js";
import { flame } from "./flame.js";
import { bytes, moment, number, percent, shortPath, site, words } from "./format.js";
import { plot } from "./plot.js";
import { among, go, note, whole } from "./route.js";
import { table } from "./table.js";

const COLOURS = {
  parameter: "series-0", gradient: "series-2", optimizer_state: "series-4", activation: "series-1",
  temporary: "series-3", communication: "series-5", other: "muted", unknown: "faint",
};
const SIZES = { fromZero: true, yFormat: bytes, yTicks: { isBinary: true } };
const GROWING = ["leak", "cache-filling", "growing-graph"];
const keyOf = (kinds, ...more) => legend([...kinds.map((kind) => [words(kind), COLOURS[kind]]), ...more]);

/** The tallest comes first, so that each lower one is painted over it. */
function stacked(x, kinds) {
  let sums = x.map(() => 0);
  return Object.entries(kinds).map(([kind, sizes]) => ({ x, y: (sums = sums.map((sum, n) => sum + sizes[n])), colour: COLOURS[kind], style: "area" })).reverse();
}

function parts(kinds, n) {
  const sizes = Object.entries(kinds).filter(([, own]) => own[n]).reverse();
  return [h("strong", bytes(sizes.reduce((sum, [, own]) => sum + own[n], 0))), ...sizes.map(([kind, own]) => `${words(kind)} ${bytes(own[n])}`)];
}

function throughStep({ at, has_times, kinds, reserved, phases, peak }, step) {
  const series = [...stacked(at, kinds), ...(reserved ? [{ x: at, y: reserved, colour: "text", style: "steps" }] : [])];
  return card([step == null ? "Over time" : `During step ${step}`, keyOf(Object.keys(kinds), ...(reserved ? [["reserved", "text"]] : []))],
    plot({
      label: "Memory over time, stacked by kind", height: 240, series, ...SIZES, xFormat: has_times ? moment : number,
      marks: () => [{ x: at[peak], text: "peak", colour: "text" }],
      describe: (_, n) => [phases[n], ...parts(kinds, n), reserved && `reserved ${bytes(reserved[n])}`],
    }));
}

/** Growth gets a scale of its own, since beside a high peak it would look flat. */
function overSteps(steps, finding, isGrowing) {
  const x = steps.map((row) => row.step);
  const curve = (title, name, colour) => ({ title, x, y: steps.map((row) => row[name]), colour });
  const [peak, left] = [curve("peak", "peak_bytes", "series-1"), curve("left at the end", "allocated_bytes", "series-0")];
  const chart = (label, series, fromZero) => h("div", legend(series.map(({ title, colour }) => [title, colour])), plot({
    label, height: 160, series, ...SIZES, fromZero,
    marks: () => (finding?.step != null && finding.severity !== "info" ? [{ x: finding.step, text: finding.code, colour: "error" }] : []),
    describe: (_, n) => [`step ${x[n]}`, `peak ${bytes(peak.y[n])}`, `left ${bytes(left.y[n])}`],
  }));
  return card("From step to step", h("div.grid", isGrowing && chart("Memory left at the end of each step", [left], false), chart("Memory from step to step", [peak, left], true)));
}

function atPeak(holders, params) {
  const order = among(params.by, ["kind", "module", "line"]);
  const items = holders.map(({ kind, module, op, site: where, bytes: size }) => {
    const [modules, line] = [module ? module.split(".") : [], where && shortPath(where)];
    const path = { kind: [words(kind), ...modules, op], module: [...modules, words(kind), op], line: [line || "no line", op, words(kind)] }[order];
    return { path: path.filter(Boolean), size, colour: COLOURS[kind] };
  });
  const orders = tabs("First by", [["kind", "By kind"], ["module", "By module"], ["line", "By line"]], order, (by) => go({ by, focus: null }));
  return card(["At the peak", orders], flame("peak", items, bytes, params.focus?.split("\t") ?? [], (path) => note({ focus: path.join("\t") })));
}

function lines(rows, key, bar, finding) {
  const listed = rows.map(({ file, line, kind, ...rest }) => ({ source: site(file, line), kind: words(kind), ...rest }));
  const marked = finding?.file && site(finding.file, finding.line);
  return table(listed, { key, bar, page: 15, titles: { op: "operator", against_bytes: "benchmark" }, classOf: (row) => (marked && row.source === marked ? "marked" : "") });
}

export async function show({ root, params, finding: shownFinding, side, sides }) {
  const isChosen = params.rank != null || params.step != null;
  const wanted = isChosen ? { rank: whole(params.rank), step: whole(params.step) } : { rank: shownFinding?.rank, step: shownFinding?.step };
  const has = (place) => isAvailable("memory", { side, ...place });
  const report = await ask("memory", { side, ...[wanted, { rank: wanted.rank }].find(has) });
  const { peak, against, tables } = report;
  // Another rank, or the other run, does not have what was found.
  const finding = side === "target" && (shownFinding?.evidence.ranks ?? [shownFinding?.rank]).includes(peak.rank) ? shownFinding : null;
  const isGrowing = GROWING.includes(shownFinding?.code);
  const ranks = tables.ranks.filter(({ rank }) => rank === peak.rank || has({ rank })).map((row) => [row.rank, `${row.rank} (${bytes(row.peak_bytes)})`]);
  const pickers = [
    sides,
    select("Rank", ranks, peak.rank, (rank) => go({ rank, step: null })),
    select("Step", report.kept.filter((step) => step === peak.step || has({ rank: peak.rank, step })), peak.step, (step) => go({ rank: peak.rank, step })),
    wanted.step != null && peak.step != null && wanted.step !== peak.step && h("span.hint", `The blocks of step ${wanted.step} were not kept, so this is step ${peak.step}.`),
  ];
  root.append(...[
    pickers.some(Boolean) && h("div.toolbar", pickers),
    figures([
      ["Peak", bytes(peak.bytes), [`rank ${peak.rank}`, peak.step != null && `step ${peak.step}`, peak.device, peak.phase].filter(Boolean).join(", ")],
      ["Reached at", peak.op ?? peak.module, site(peak.file, peak.line)],
      ["Reserved", peak.reserved_bytes && bytes(peak.reserved_bytes), peak.reserved_bytes && `${percent(peak.bytes / peak.reserved_bytes)} used at the peak`],
      ["The benchmark's peak", against && bytes(against.bytes), against && `${peak.bytes >= against.bytes ? "+" : ""}${bytes(peak.bytes - against.bytes)} here`],
    ]),
    isGrowing && overSteps(tables.steps, finding, true),
    throughStep(report.course, peak.step),
    atPeak(report.holders, params),
    !isGrowing && tables.steps.length > 1 && overSteps(tables.steps, finding),
    tables.changed_lines.length > 0 && card("What changed from the benchmark", lines(tables.changed_lines, "changes", "change_bytes", finding)),
    tables.lines.length > 0 && card("Source lines at the peak", lines(tables.lines, "lines", "bytes", finding)),
  ].filter(Boolean));
}
