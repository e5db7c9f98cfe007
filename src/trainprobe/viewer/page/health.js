// A job's curves, and each layer and rank from step to step.

import { ask, isAvailable } from "./api.js";
import { lastUpTo } from "./canvas.js";
import { card, clamp, fill, h, largest, legend, select, tabs } from "./dom.js";
import { bytes, duration, number } from "./format.js";
import { diverging, heatmap, numbers, rising } from "./heatmap.js";
import { plot } from "./plot.js";
import { among, go, note, whole } from "./route.js";
import { explain } from "./shell.js";

const CURVES = {
  loss: ["Loss"], eval_loss: ["Validation loss"], grad_norm: ["Gradient norm"], lr: ["Learning rate"], loss_scale: ["Loss scale"],
  seconds: ["Time of a step", (seconds) => duration(seconds * 1e9)], memory: ["Peak memory", bytes],
};
const WAITS = { "seconds.data": "Waiting for data", "seconds.communication": "Waiting for other ranks" };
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
const key = (sides) => "bench" in sides && legend(Object.keys(sides).map((side) => [NAMES[side], COLOURS[side]]));

function curve(label, sides, format, marks) {
  const series = Object.entries(sides).map(([side, [x, y]]) => ({ side, x, y, colour: COLOURS[side] }));
  const values = series.flatMap(({ y }) => y.filter((value) => value != null));
  const log = values.every((value) => value > 0) && largest(values) > 100 * -largest(values.map((value) => -value), -Infinity);
  const at = ({ side, x, y }, step) => {
    const value = step > x.at(-1) ? undefined : y[lastUpTo(x, step)];
    return value !== undefined && `${series.length > 1 ? `${NAMES[side]} ` : ""}${value == null ? "not finite" : format(value)}`;
  };
  return plot({ label, height: 160, series, log, yFormat: format, marks: () => marks, describe: ({ x }, n) => [`step ${x[n]}`, ...series.map((own) => at(own, x[n]))] });
}

/** Each cell over the median of its row. */
function overMedian(rows) {
  return rows.map((row) => {
    const sorted = row.filter((value) => value > 0).sort((a, b) => a - b);
    const usual = sorted[sorted.length >> 1];
    return row.map((value) => (Number.isNaN(value) ? value : value != null && usual ? value / usual : null));
  });
}

const transposed = (rows) => rows[0].map((_, column) => rows.map((row) => row[column]));
const text = (value) => (Number.isNaN(value) ? "not finite" : number(value));

/** A map of `heat`, coloured by `ratios` if there are any. */
function stepMap(label, names, { steps, values }, ratios, finding, { marked, onPick, format = text }) {
  const firsts = steps.map(([first]) => first);
  return heatmap({
    label, rows: names, columns: firsts.map(String), values: ratios ?? values, onPick, rowHeight: names.length < 16 ? 20 : 12,
    scale: ratios ? diverging(ratios, number) : rising(values, format),
    marked: () => ({ row: marked() < 0 ? undefined : marked(), column: finding?.step == null ? -1 : lastUpTo(firsts, finding.step) }),
    describe: (y, x) => [names[y], `step ${[...new Set(steps[x])].join(" to ")}`, format(values[y][x]), ratios?.[y][x] >= 0 && `${number(ratios[y][x])}×`],
  });
}

async function askHeat(name, query) {
  const heat = await ask(name, query);
  return { ...heat, values: numbers(heat.values) };
}

async function layers({ params, finding, keys }, { maps, shared_maps, attempt }, marks) {
  const usual = finding?.evidence.metric ?? MAP_OF_CODE[finding?.code] ?? (finding?.evidence.phase === "backward" ? "gradient.norm" : null);
  const metric = among(params.metric ?? usual, maps);
  const [heat, against] = await Promise.all([askHeat("heat", { attempt, metric }), shared_maps.includes(metric) && ask("against", { attempt, metric })]);
  const sides = { ...(against && { bench: numbers(against.bench) }), target: heat.values };
  const isShared = sides.bench?.some((row) => row.some((value) => value != null));
  const scales = [["value", "Value"], ["usual", "Relative to its median"], ...(isShared ? [["bench", "Relative to the benchmark"]] : [])];
  const isSpike = finding?.code.endsWith("spike");
  const scale = among(params.scale ?? (finding?.source === "curves" ? "bench" : isSpike ? "usual" : null), scales.map(([name]) => name));
  const ratios = scale === "value" ? null : scale === "bench" ? numbers(against.ratios) : overMedian(heat.values);
  const names = heat.names.map((name) => name || "(model)");
  const isBlamed = (name) => finding?.module != null && (name === finding.module || name.replace(/\.[^.]*$/, "") === finding.module);
  let row = params.layer ? names.indexOf(params.layer) : heat.names.findIndex(isBlamed);
  const own = h("div");
  const map = stepMap(`${MAPS[metric]}, by layer and step`, names, heat, ratios, finding, { marked: () => row, onPick: choose });

  function drawRow() {
    const points = (values) => {
      const known = [...values.keys()].filter((x) => values[x] != null);
      return [known.map((x) => heat.steps[x][0]), known.map((x) => (Number.isNaN(values[x]) ? null : values[x]))];
    };
    const lines = Object.entries(sides).map(([side, values]) => [side, points(values[row])]).filter(([, [x]]) => x.length);
    fill(own, h("div.between", h("h3", names[row]), key(Object.fromEntries(lines))), curve(`${MAPS[metric]} of ${names[row]}`, Object.fromEntries(lines), number, marks));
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

async function ranks({ params, finding }, { of_ranks, attempt }) {
  const metrics = of_ranks.filter((metric) => isAvailable("ranks", { attempt, metric }));
  const metric = among(params["ranks.metric"], metrics);
  const titleOf = (name) => CURVES[name]?.[0] ?? WAITS[name] ?? MAPS[name] ?? name;
  const scale = among(params["ranks.scale"], ["value", "usual"]);
  const pickers = [
    select("Metric of ranks", metrics.map((name) => [name, titleOf(name)]), metric, (name) => go({ "ranks.metric": name })),
    tabs("Scale of ranks", [["value", "Value"], ["usual", "Relative to the median rank"]], scale, (name) => go({ "ranks.scale": name })),
  ];
  const heat = await askHeat("ranks", { attempt, metric });
  const unit = CURVES[metric.split(".")[0]]?.[1];
  const options = { marked: () => heat.names.indexOf(`${finding?.rank}`), format: (value) => (unit && !Number.isNaN(value) ? unit : text)(value) };
  const ratios = scale === "usual" ? transposed(overMedian(transposed(heat.values))) : null;
  return card(["Ranks by step", pickers], stepMap(`${titleOf(metric)}, by rank and step`, heat.names.map((rank) => `rank ${rank}`), heat, ratios, finding, options));
}

export async function show(context) {
  const { root, overview, params, finding } = context;
  const asked = { attempt: whole(params.attempt, finding?.evidence.attempt ?? 0) };
  const health = await ask("health", isAvailable("health", asked) ? asked : { attempt: 0 });
  const alarms = overview.findings.filter((own) => own.view === "health" && own.step != null && (own.evidence.attempt ?? 0) === health.attempt);
  const marks = alarms.map((own) => ({ x: own.step, colour: own.severity === "error" ? "error" : "warning", text: own === (finding ?? alarms[0]) && own.code }));
  const curves = Object.entries(health.curves).map(([metric, sides]) => card([CURVES[metric][0], key(sides)], curve(CURVES[metric][0], sides, CURVES[metric][1] ?? number, marks)));
  const attempts = select("Attempt", health.attempts.filter((attempt) => isAvailable("health", { attempt })), health.attempt, (attempt) => go({ attempt }));
  root.append(...[
    attempts && h("div.toolbar", attempts),
    h("div.grid", curves.slice(0, 2)),
    health.maps.length > 0 && (await layers(context, health, marks).catch(explain)),
    health.of_ranks.length > 0 && (await ranks(context, health).catch(explain)),
    h("div.grid", curves.slice(2)),
  ].filter(Boolean));
}
