// The ranks of a profile side by side.

import { ask } from "./api.js";
import { card, clamp, h, largest, select, tabs } from "./dom.js";
import { bytes, column, number, percent } from "./format.js";
import { heatmap, rising } from "./heatmap.js";
import { pipelineOf } from "./pipeline.js";
import { among, go, link } from "./route.js";
import { milliseconds, partsOf } from "./step.js";
import { legendOf, stack, table } from "./table.js";

const MEASURES = { bytes: "Size", time_ms: "Time", bandwidth_gb_s: "Bandwidth" };
const MOST_RANKS = 256; // in the matrix of links
const LISTED_RANKS = 16; // at first; with more, the slow ones come first
const MOST_COLUMNS = 300; // more steps share a column
// The columns of the analysis's table `steps`, and its time without waiting.
const METRICS = {
  own_ms: "Step without waiting", duration_ms: "Step", compute_ms: "Compute", exposed_ms: "Exposed communication",
  overlapped_ms: "Overlapped communication", bubble_ms: "Exposed sends and receives", copies_ms: "Copies", idle_ms: "Idle",
  idle_data_ms: "Idle: waiting for data", idle_gc_ms: "Idle: garbage collection", idle_compile_ms: "Idle: compiling", idle_python_ms: "Idle: Python",
  idle_sync_ms: "Idle: after a synchronisation", idle_launch_ms: "Idle: late launches", idle_queued_ms: "Idle: with work queued", idle_unknown_ms: "Idle: cause unknown",
  span_ms: "First kernel to last", lead_ms: "Before the first kernel", tail_ms: "After the last kernel", overhead_ms: "The profiler's overhead",
  model_flops: "Model FLOPs", hardware_flops: "Hardware FLOPs", model_tflops: "Model TFLOP/s", mfu: "MFU", hfu: "HFU", uncounted_ms: "Work without a FLOP count",
};
const ascending = (values) => [...new Set(values)].sort((a, b) => a - b);

/** As many as a matrix holds, around the rank of the finding; and a notice if that is not all. */
function inMatrix(all, finding) {
  const first = clamp(all.indexOf(finding?.rank) - MOST_RANKS / 2, 0, Math.max(all.length - MOST_RANKS, 0));
  const ranks = all.slice(first, first + MOST_RANKS);
  return [ranks, ranks.length < all.length && h("p.hint", `The matrix shows ranks ${ranks[0]} to ${ranks.at(-1)} of ${all.length}. The table below has all of them.`)];
}

function ranksBySteps(byStep, slowRank, { params, side }) {
  const [ranks, steps] = [ascending(byStep.rank), ascending(byStep.step)];
  const metrics = Object.entries(METRICS).filter(([name]) => byStep[name].some(Boolean));
  if (byStep.rank.length < 2 || !metrics.length) return null;
  const metric = among(params.metric, metrics.map(([name]) => name));
  const format = /^[mh]fu$/.test(metric) ? percent : column(metric).format;
  const merged = Math.ceil(steps.length / MOST_COLUMNS);
  const [rowOf, columnOf] = [new Map(ranks.map((rank, n) => [rank, n])), new Map(steps.map((step, n) => [step, Math.floor(n / merged)]))];
  const firsts = steps.filter((_, n) => n % merged === 0);
  const cells = ranks.map(() => firsts.map(() => null));
  byStep[metric].forEach((value, n) => {
    const [row, x] = [cells[rowOf.get(byStep.rank[n])], columnOf.get(byStep.step[n])];
    if (value != null && !(row[x]?.value >= value)) row[x] = { value, step: byStep.step[n] };
  });
  const values = cells.map((row) => row.map((cell) => cell?.value ?? null));
  return card(["Ranks by steps", select("Metric", metrics, metric, (metric) => go({ metric }))],
    merged > 1 && h("p.hint", `Each column shows the highest of ${merged} steps.`),
    heatmap({
      label: `${METRICS[metric]}, by rank and step`,
      rows: ranks.map((rank) => `rank ${rank}`), columns: firsts.map((step) => `step ${step}`), values,
      scale: rising(values, format, { fromZero: true }), rowHeight: 22, columnWidth: 140, cellText: format,
      marked: () => ({ row: rowOf.get(slowRank) }),
      describe: (row, x) => [`rank ${ranks[row]}, step ${cells[row][x].step}`, format(values[row][x])],
      onPick: (row, x) => (location.hash = link("timeline", { side, rank: ranks[row], step: cells[row][x]?.step })),
    }));
}

function links(rows, params, finding) {
  const measure = among(params.measure ?? (finding?.code === "slow-link" ? "bandwidth_gb_s" : null), Object.keys(MEASURES));
  const [ranks, notice] = inMatrix(ascending(rows.flatMap((row) => [row.source, row.target])), finding);
  const byPair = new Map(rows.toSorted((a, b) => a.bytes - b.bytes).map((row) => [`${row.source} ${row.target}`, row]));
  const cells = ranks.map((source) => ranks.map((target) => (source === target ? null : byPair.get(`${source} ${target}`))));
  const [values, { format }] = [cells.map((row) => row.map((link) => link?.[measure] ?? null)), column(measure)];
  const tip = ({ source, target, transport, ...link }) => [`rank ${source} to ${target}, over ${transport}`, `${bytes(link.bytes)} in ${milliseconds(link.time_ms)}: ${number(link.bandwidth_gb_s)} GB/s`];
  return card(["Communication matrix", tabs("Measure", Object.entries(MEASURES), measure, (measure) => go({ measure }))],
    notice,
    heatmap({
      label: "Traffic from the rank of each row to the rank of each column",
      rows: ranks.map((rank) => `from ${rank}`), columns: ranks.map((rank) => `to ${rank}`), values,
      scale: rising(values, format, { fromZero: true }), rowHeight: 30, columnWidth: 96, cellText: format,
      describe: (row, column) => tip(cells[row][column]),
    }),
    table(rows, { key: "links", bar: measure, page: 8 }));
}

/** NCCL and gloo do not tell what crosses each link. */
function waits(times, ranks) {
  const kinds = Object.keys(times);
  const values = ranks.map((rank) => kinds.map((kind) => times[kind][rank] ?? null));
  return card("Communication matrix", h("p.hint", "This is the time per step that each rank spends in each collective. The rank that the others wait for spends the least."),
    heatmap({
      label: "Time in collectives, by rank",
      rows: ranks.map((rank) => `rank ${rank}`), columns: kinds, values,
      scale: rising(values, milliseconds, { fromZero: true }), rowHeight: 26, columnWidth: 140, cellText: milliseconds,
      describe: (row, column) => [`rank ${ranks[row]}, ${kinds[column]}`, milliseconds(values[row][column])],
    }));
}

export async function profiled({ params, finding: shownFinding, side }) {
  const finding = side === "target" ? shownFinding : null;
  const { ranks, collectives, links: between, waits: times, steps: byStep, pipeline, stages } = await ask("cluster", { side });
  const longest = largest(ranks.map((row) => row.duration_ms));
  const isSlow = (row) => row.role === "slow";
  const steps = table(ranks.toSorted((a, b) => (ranks.length > LISTED_RANKS) * (isSlow(b) - isSlow(a))), {
    key: "ranks", page: LISTED_RANKS,
    names: ["rank", ...(ranks.some(isSlow) ? ["role"] : []), "parts", "duration_ms", "compute_ms", "exposed_ms", "overlapped_ms", "idle_ms"],
    titles: { role: "", parts: "", duration_ms: "step" },
    cells: { role: (row) => isSlow(row) && h("span.chip.origin", "slow"), parts: (row) => stack(partsOf(row), longest, milliseconds) },
    classOf: (row) => (isSlow(row) ? "marked" : ""),
  });
  const schedule = pipeline && (await pipelineOf(pipeline, stages, { params, finding, side }));
  const matrix = between.length > 0 ? links(between, params, finding) : Object.keys(times).length > 0 && waits(times, ranks.map((row) => row.rank));
  const ofFinding = { "pipeline-bubble": schedule, "slow-stage": schedule, "slow-link": matrix }[finding?.code];
  const cards = [
    ofFinding,
    card(["A step on each rank", legendOf(partsOf(ranks[0]))], steps),
    schedule,
    ranksBySteps(byStep, ranks.find(isSlow)?.rank, { params, side }),
    matrix,
    collectives.length > 0 && card("Collectives", table(collectives, { key: "collectives", bar: "time_ms" })),
  ];
  return [...new Set(cards)].filter(Boolean);
}
