// The ranks side by side: from a profile, and from a monitored job as it runs.

import { ask, isReport } from "./api.js";
import { card, empty, fill, h, largest, tabs } from "./dom.js";
import { describe } from "./findings.js";
import { bytes, column, duration, number } from "./format.js";
import { heatmap, rising } from "./heatmap.js";
import { among, go } from "./route.js";
import { explain } from "./shell.js";
import { milliseconds, partsOf } from "./step.js";
import { legendOf, stack, table } from "./table.js";

const MEASURES = { bytes: "Size", time_ms: "Time", bandwidth_gb_s: "Bandwidth" };
const MOST_RANKS = 256; // in a matrix; the tables hold all
const chip = (text, tone) => text && h(`span.chip.${tone}`, text);

function links(rows, params, finding) {
  const measure = among(params.measure ?? (finding?.code === "slow-link" ? "bandwidth_gb_s" : null), Object.keys(MEASURES));
  const ranks = [...new Set(rows.flatMap((row) => [row.source, row.target]))].sort((a, b) => a - b).slice(0, MOST_RANKS);
  const byPair = new Map(rows.toSorted((a, b) => a.bytes - b.bytes).map((row) => [`${row.source} ${row.target}`, row]));
  const cells = ranks.map((source) => ranks.map((target) => (source === target ? null : byPair.get(`${source} ${target}`))));
  const [values, { format }] = [cells.map((row) => row.map((link) => link?.[measure] ?? null)), column(measure)];
  const tip = ({ source, target, transport, ...link }) => [`rank ${source} to ${target}, over ${transport}`, `${bytes(link.bytes)} in ${milliseconds(link.time_ms)}: ${number(link.bandwidth_gb_s)} GB/s`];
  return card(["Communication matrix", tabs("Measure", Object.entries(MEASURES), measure, (measure) => go({ measure }))],
    heatmap({
      label: "Traffic from the rank of each row to the rank of each column",
      rows: ranks.map((rank) => `from ${rank}`), columns: ranks.map((rank) => `to ${rank}`), values,
      scale: rising(values, format, { fromZero: true }), rowHeight: 30, columnWidth: 96, cellText: format,
      describe: (row, column) => tip(cells[row][column]),
    }),
    table(rows, { key: "links", bar: measure, page: 8 }));
}

/** NCCL and gloo do not tell what crosses each link. */
function waits(times, allRanks) {
  const [kinds, ranks] = [Object.keys(times), allRanks.slice(0, MOST_RANKS)];
  const values = ranks.map((rank) => kinds.map((kind) => times[kind][rank] ?? null));
  return card("Communication matrix", h("p.hint", "This is the time per step that each rank spends in each collective. The rank that the others wait for spends the least."),
    heatmap({
      label: "Time in collectives, by rank",
      rows: ranks.map((rank) => `rank ${rank}`), columns: kinds, values,
      scale: rising(values, milliseconds, { fromZero: true }), rowHeight: 26, columnWidth: 140, cellText: milliseconds,
      describe: (row, column) => [`rank ${ranks[row]}, ${kinds[column]}`, milliseconds(values[row][column])],
    }));
}

function profiled({ ranks, collectives, links: between, waits: times }, params, finding) {
  const longest = largest(ranks.map((row) => row.duration_ms));
  const isSlow = (row) => row.role === "slow";
  const steps = table(ranks.toSorted((a, b) => (ranks.length > 100) * (isSlow(b) - isSlow(a))), {
    key: "ranks",
    names: ["rank", ...(ranks.some(isSlow) ? ["role"] : []), "parts", "duration_ms", "compute_ms", "exposed_ms", "overlapped_ms", "idle_ms"],
    titles: { role: "", parts: "", duration_ms: "step" },
    cells: { role: (row) => isSlow(row) && chip("slow", "origin"), parts: (row) => stack(partsOf(row), longest, milliseconds) },
    classOf: (row) => (isSlow(row) ? "marked" : ""),
  });
  return [
    card(["A step on each rank", legendOf(partsOf(ranks[0]))], steps),
    between.length > 0 ? links(between, params, finding) : Object.keys(times).length > 0 && waits(times, ranks.map((row) => row.rank)),
    collectives.length > 0 && card("Collectives", table(collectives, { key: "collectives", bar: "time_ms" })),
  ];
}

function watched({ ranks, findings, is_over }) {
  if (!ranks.length) return empty("No rank has reported its state.", "A job reports it every second if you start it with:", "trainprobe monitor -o RUN -- COMMAND");
  const parts = (row) => [["compute", row.compute_seconds, "series-0"], ["communication", row.communication_seconds, "series-1"], ["waiting for data", row.data_seconds, "series-3"]];
  const longest = largest(ranks.map((row) => parts(row).reduce((sum, [, time]) => sum + time, 0)));
  const blamed = new Map(findings.map((finding) => [finding.rank, finding.code]));
  const isLive = !is_over && !isReport;
  return card([isLive ? "Now" : "Last reported state", isLive && chip("live", "passed"), legendOf(parts({}))],
    findings.map((finding) => describe(finding)),
    table(ranks.toSorted((a, b) => (ranks.length > 100) * (blamed.has(b.rank) - blamed.has(a.rank))), {
      key: "live",
      names: ["rank", "host", "state", "step", "parts", "step_seconds", "loss", "device_bytes", "host_bytes"],
      titles: { parts: "", step_seconds: "a step", device_bytes: "device memory", host_bytes: "host memory" },
      cells: {
        state: (row) => chip(blamed.get(row.rank), "origin") ?? (row.state === "running" ? row.activity : row.state),
        parts: (row) => stack(parts(row), longest, (seconds) => duration(seconds * 1e9)),
      },
      classOf: (row) => (blamed.has(row.rank) ? "marked" : ""),
    }));
}

export async function show({ root, overview, params, finding, side, sides, signal }) {
  if (sides) root.append(h("div.toolbar", sides));
  const now = h("div");
  async function look() {
    const state = await ask("live", { side });
    // A filter that is being typed is not swept away.
    if (!now.querySelector("input:focus")) fill(now, watched(state));
    if (!state.is_over && !isReport) setTimeout(() => signal.aborted || look().catch((problem) => fill(now, explain(problem))), 1000);
  }
  if (overview.has_metrics) await look(root.append(now));
  if (overview.has_profile) root.append(...profiled(await ask("cluster", { side }), params, finding).filter(Boolean));
}
