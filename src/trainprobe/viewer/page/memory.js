// Memory through a step and from step to step, and what is alive at the peak.

import { ask } from "./api.js";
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

function overSteps(steps, finding) {
  const x = steps.map((row) => row.step);
  const series = [["peak_bytes", "series-1"], ["allocated_bytes", "series-0"]].map(([name, colour]) => ({ x, y: steps.map((row) => row[name]), colour }));
  return card(["From step to step", legend([["peak", "series-1"], ["left at the end", "series-0"]])],
    plot({
      label: "Memory from step to step", height: 160, series, ...SIZES,
      marks: () => (finding?.step != null && finding.severity !== "info" ? [{ x: finding.step, text: finding.code, colour: "error" }] : []),
      describe: (_, n) => [`step ${x[n]}`, `peak ${bytes(steps[n].peak_bytes)}`, `left ${bytes(steps[n].allocated_bytes)}`],
    }));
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

export async function show({ root, params, finding, side, sides }) {
  const report = await ask("memory", { side, rank: whole(params.rank), step: whole(params.step) });
  const { peak, against, tables } = report;
  const pickers = [sides, select("Rank", tables.ranks.map((row) => [row.rank, `${row.rank} (${bytes(row.peak_bytes)})`]), peak.rank, (rank) => go({ rank, step: null })), select("Step", report.kept, peak.step, (step) => go({ step }))];
  root.append(...[
    pickers.some(Boolean) && h("div.toolbar", pickers),
    figures([
      ["Peak", bytes(peak.bytes), [`rank ${peak.rank}`, peak.device, peak.phase].filter(Boolean).join(", ")],
      ["Reached at", peak.op ?? peak.module, site(peak.file, peak.line)],
      ["Reserved", peak.reserved_bytes && bytes(peak.reserved_bytes), peak.reserved_bytes && `${percent(peak.bytes / peak.reserved_bytes)} used at the peak`],
      ["The benchmark's peak", against && bytes(against.bytes), against && `${peak.bytes >= against.bytes ? "+" : ""}${bytes(peak.bytes - against.bytes)} here`],
    ]),
    finding?.code === "leak" && overSteps(tables.steps, finding),
    throughStep(report.course, peak.step),
    atPeak(report.holders, params),
    finding?.code !== "leak" && tables.steps.length > 1 && overSteps(tables.steps, finding),
    tables.changed_lines?.length > 0 && card("What changed from the benchmark", lines(tables.changed_lines, "changes", "change_bytes", finding)),
    tables.lines.length > 0 && card("Source lines at the peak", lines(tables.lines, "lines", "bytes", finding)),
  ].filter(Boolean));
}
