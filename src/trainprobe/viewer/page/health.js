// The monitor's curves, and each layer from step to step.

import { ask } from "./api.js";
import { lastUpTo } from "./canvas.js";
import { card, clamp, fill, h, largest, legend, select, tabs } from "./dom.js";
import { bytes, duration, number } from "./format.js";
import { diverging, heatmap, rising } from "./heatmap.js";
import { plot } from "./plot.js";
import { among, go, note, whole } from "./route.js";

const CURVES = {
  loss: ["Loss"], grad_norm: ["Gradient norm"], lr: ["Learning rate"], loss_scale: ["Loss scale"],
  seconds: ["Time of a step", (seconds) => duration(seconds * 1e9)], memory: ["Peak memory", bytes],
};
const MAPS = {
  "activation.rms": "Activations, RMS", "activation.absmax": "Activations, largest", "activation_gradient.rms": "Their gradients, RMS",
  "activation_gradient.underflow": "Underflow in float16", "gradient.norm": "Weights' gradients, norm", "weight.norm": "Weights, norm",
  "update.ratio": "Update-to-weight ratio", "update.lost": "Updates lost to rounding", "moment2.rms": "Adam's second moment",
  "routing.busiest": "Busiest experts' share", "payload.rms": "Collectives' data, RMS",
  "attention.entropy": "Attention entropy", "attention.max_logit": "Largest attention logit", "routing.entropy": "Router entropy",
};
const MAP_OF_CODE = {
  "gradient-spike": "gradient.norm", "vanishing-gradients": "gradient.norm", "no-gradient": "gradient.norm", "gradients-not-zeroed": "gradient.norm",
  "float16-underflow": "activation_gradient.underflow", "not-in-optimizer": "weight.norm", "update-rounds-away": "update.lost", "routing-collapsed": "routing.busiest",
  "weight-never-moves": "update.ratio", "learning-rate-zero": "update.ratio", "gradient-scale": "gradient.norm",
};
const COLOURS = { bench: "faint", target: "series-0" };
const NAMES = { bench: "benchmark", target: "target" };

function curve(label, sides, format, marks) {
  const series = Object.entries(sides).map(([side, [x, y]]) => ({ side, x, y, colour: COLOURS[side] }));
  const values = series.flatMap(({ y }) => y.filter((value) => value != null));
  const log = values.every((value) => value > 0) && largest(values) > 100 * -largest(values.map((value) => -value), -Infinity);
  const at = ({ side, x, y }, step) => {
    const value = y[lastUpTo(x, step)];
    return value !== undefined && `${series.length > 1 ? `${NAMES[side]} ` : ""}${value == null ? "not finite" : format(value)}`;
  };
  return plot({ label, height: 160, series, log, yFormat: format, marks: () => marks, describe: ({ x }, n) => [`step ${x[n]}`, ...series.map((own) => at(own, x[n]))] });
}

/** Each cell over the benchmark's for the same layer and step, or over the layer's own median. */
function ratios({ names, steps, values }, bench) {
  const rows = bench && new Map(bench.names.map((name, row) => [name, bench.values[row]]));
  const columns = bench && new Map(bench.steps.map(([first], column) => [first, column]));
  return values.map((row, n) => {
    const sorted = row.filter((value) => value > 0).sort((a, b) => a - b);
    return row.map((value, column) => {
      const other = bench ? rows.get(names[n])?.[columns.get(steps[column][0])] : sorted[sorted.length >> 1];
      return value < 0 ? value : value === other ? 1 : value != null && other > 0 ? value / other : null;
    });
  });
}

async function layers({ params, finding, overview, keys }, { maps, attempt }, marks) {
  const usual = finding?.evidence.metric ?? MAP_OF_CODE[finding?.code] ?? (finding?.evidence.phase === "backward" ? "gradient.norm" : null);
  const metric = among(params.metric ?? usual, maps);
  const scales = [["value", "Value"], ["usual", "Relative to its median"], ...(overview.views.health === 2 ? [["bench", "Relative to the benchmark"]] : [])];
  const isSpike = finding?.code.endsWith("spike");
  const scale = among(params.scale ?? (finding?.source === "curves" ? "bench" : isSpike ? "usual" : null), scales.map(([name]) => name));
  const heat = await ask("heat", { attempt, metric, side: "target" });
  const values = scale === "value" ? heat.values : ratios(heat, scale === "bench" && (await ask("heat", { attempt, metric, side: "bench" })));
  const [names, firsts] = [heat.names.map((name) => name || "(model)"), heat.steps.map(([first]) => first)];
  const isBlamed = (name) => finding?.module != null && (name === finding.module || name.replace(/\.[^.]*$/, "") === finding.module);
  let row = params.layer ? names.indexOf(params.layer) : heat.names.findIndex(isBlamed);
  const own = h("div");
  const map = heatmap({
    label: `${MAPS[metric]}, by layer and step`, rows: names, columns: firsts.map(String), values,
    scale: (scale === "value" ? rising : diverging)(values, number),
    marked: () => ({ row: row < 0 ? undefined : row, column: finding?.step == null ? -1 : lastUpTo(firsts, finding.step) }),
    describe: (y, x) => [names[y], `step ${[...new Set(heat.steps[x])].join(" to ")}`, heat.values[y][x] < 0 ? "not finite" : number(heat.values[y][x]), scale !== "value" && values[y][x] >= 0 && `${number(values[y][x])}×`],
    onPick: choose,
  });

  function drawRow() {
    const known = [...firsts.keys()].filter((x) => heat.values[row][x] != null);
    const points = [known.map((x) => firsts[x]), known.map((x) => (heat.values[row][x] < 0 ? null : heat.values[row][x]))];
    fill(own, h("h3", names[row]), curve(`${MAPS[metric]} of ${names[row]}`, { target: points }, number, marks));
  }

  function choose(wanted) {
    row = clamp(wanted, 0, names.length - 1);
    note({ layer: names[row] });
    map.paint();
    drawRow();
  }

  if (row >= 0) drawRow();
  keys({ ArrowDown: () => choose(row + 1), ArrowUp: () => choose(row - 1) });
  const pickers = [select("Metric", maps.map((name) => [name, MAPS[name]]), metric, (metric) => go({ metric })), tabs("Scale", scales, scale, (scale) => go({ scale }))];
  return card(["Layers by step", pickers], map, own);
}

export async function show(context) {
  const { root, overview, params, finding } = context;
  const health = await ask("health", { attempt: whole(params.attempt, finding?.evidence.attempt ?? 0) });
  const alarms = overview.findings.filter((own) => own.view === "health" && own.step != null && (own.evidence.attempt ?? 0) === health.attempt);
  const marks = alarms.map((own) => ({ x: own.step, colour: own.severity === "error" ? "error" : "warning", text: own === (finding ?? alarms[0]) && own.code }));
  const key = () => overview.views.health === 2 && legend(Object.keys(NAMES).map((side) => [NAMES[side], COLOURS[side]]));
  const curves = Object.entries(health.curves).map(([metric, sides]) => card([CURVES[metric][0], key()], curve(CURVES[metric][0], sides, CURVES[metric][1] ?? number, marks)));
  const attempts = select("Attempt", health.attempts, health.attempt, (attempt) => go({ attempt }));
  root.append(...[
    attempts && h("div.toolbar", attempts),
    h("div.grid", curves.slice(0, 2)),
    health.maps.length > 0 && (await layers(context, health, marks)),
    h("div.grid", curves.slice(2)),
  ].filter(Boolean));
}
