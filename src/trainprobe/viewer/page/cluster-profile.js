// The ranks of a profile side by side.

import { ask } from "./api.js";
import { card, h, largest, tabs } from "./dom.js";
import { bytes, column, number } from "./format.js";
import { heatmap, rising } from "./heatmap.js";
import { among, go } from "./route.js";
import { milliseconds, partsOf } from "./step.js";
import { legendOf, stack, table } from "./table.js";

const MEASURES = { bytes: "Size", time_ms: "Time", bandwidth_gb_s: "Bandwidth" };
const MOST_RANKS = 256; // in a matrix; the tables hold all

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

export async function profiled({ params, finding, side }) {
  const { ranks, collectives, links: between, waits: times } = await ask("cluster", { side });
  const longest = largest(ranks.map((row) => row.duration_ms));
  const isSlow = (row) => row.role === "slow";
  const steps = table(ranks.toSorted((a, b) => (ranks.length > 100) * (isSlow(b) - isSlow(a))), {
    key: "ranks",
    names: ["rank", ...(ranks.some(isSlow) ? ["role"] : []), "parts", "duration_ms", "compute_ms", "exposed_ms", "overlapped_ms", "idle_ms"],
    titles: { role: "", parts: "", duration_ms: "step" },
    cells: { role: (row) => isSlow(row) && h("span.chip.origin", "slow"), parts: (row) => stack(partsOf(row), longest, milliseconds) },
    classOf: (row) => (isSlow(row) ? "marked" : ""),
  });
  return [
    card(["A step on each rank", legendOf(partsOf(ranks[0]))], steps),
    between.length > 0 ? links(between, params, finding) : Object.keys(times).length > 0 && waits(times, ranks.map((row) => row.rank)),
    collectives.length > 0 && card("Collectives", table(collectives, { key: "collectives", bar: "time_ms" })),
  ].filter(Boolean);
}
