// The load of each expert, and of each rank that holds some.

import { ask } from "./api.js";
import { card, empty, h, largest } from "./dom.js";
import { count, number, percent } from "./format.js";
import { heatmap } from "./heatmap.js";
import { table } from "./table.js";

const nameOf = ({ module, stage }) => (stage == null ? module : `stage ${stage}: ${module}`);

/** Each layer's shares, over the share that all would have under an even load. */
function loads(label, rows, by, finding, describe) {
  const layers = [...Map.groupBy(rows, nameOf)];
  const columns = [...new Set(rows.map((row) => row[by]))].sort((a, b) => a - b);
  const cells = layers.map(([, own]) => new Map(own.map((row) => [row[by], row]))).map((own) => columns.map((column) => own.get(column)));
  const values = cells.map((row, y) => row.map((cell) => (cell ? cell.share * layers[y][1].length : null)));
  const most = largest(values.flat(), 2);
  const blamed = layers.findIndex(([, [row]]) => row.module === finding?.module);
  return card(label, heatmap({
    label, rows: layers.map(([name]) => name), columns: columns.map(String), values, rowHeight: 26, columnWidth: 96,
    scale: { stops: ["accent", "sunken", "inherited"], share: (value) => (value < 1 ? value / 2 : 0.5 + (value - 1) / (most - 1) / 2), ends: ["idle", `${number(most)}× the mean`] },
    marked: () => (blamed < 0 ? {} : { row: blamed }),
    describe: (y, x) => [layers[y][0], `${by} ${columns[x]}`, describe(cells[y][x]), `${number(values[y][x])}× the mean`],
  }));
}

export async function show({ root, finding, side, sides }) {
  const { expert_layers: layers, experts, expert_ranks: ranks } = await ask("experts", { side });
  root.append(...[
    sides && h("div.toolbar", sides),
    !layers.length && empty("This profile has no experts."),
    experts.length > 0 && loads("Tokens of each expert", experts, "expert", finding, (row) => `${count(row.tokens, "token")} a step`),
    ranks.length > 0 && loads("Work of each rank's experts", ranks, "rank", finding, (row) => `${percent(row.share)} of the layer's work`),
    layers.length > 0 && card("Layers", table(layers, { key: "layers", bar: "max_over_mean", classOf: (row) => (row.module === finding?.module ? "marked" : "") })),
  ].filter(Boolean));
}
