// A pipeline's schedule: each rank's passes over time, and the bubbles between them.

import { ask, isAvailable } from "./api.js";
import { box, fitted, surface, ticks, write } from "./canvas.js";
import { card, clamp, h, hideTip, largest, legend, select, showTip } from "./dom.js";
import { count, duration, moment, percent } from "./format.js";
import { among, go, link } from "./route.js";
import { table } from "./table.js";

const COLOURS = { forward: "work-0", backward: "collective", weights: "copy", bubble: "sunken" };
const PERIODS = { warmup: "warm-up", steady: "steady state", cooldown: "cool-down" };
const [RULER, RIGHT] = [20, 44];

const stagesOf = ({ passes }) => [...new Set(passes.map((pass) => pass.stage))].filter((stage) => stage != null).sort((a, b) => a - b);
const titleOf = (row) => `${stagesOf(row).length ? `stage ${stagesOf(row).join(", ")} · ` : ""}rank ${row.rank}`;

/** A row's bars in order of time. The last bubble has no pass after it. */
function barsOf({ passes, end }) {
  const done = passes.at(-1).at + passes.at(-1).time;
  const bars = passes.flatMap((pass) => [{ at: pass.at - pass.wait, time: pass.wait, kind: "bubble", before: pass }, pass]);
  return [...bars, { at: done, time: end - done, kind: "bubble" }].filter((bar) => bar.time > 0);
}

function describe(bar) {
  const name = (pass) => `${pass.kind} of micro-batch ${pass.micro_batch}${pass.stage == null ? "" : `, stage ${pass.stage}`}`;
  if (bar.kind !== "bubble") return [name(bar), duration(bar.time)];
  return [`bubble in the ${PERIODS[bar.before?.period ?? "cooldown"]}`, duration(bar.time), bar.before && `before the ${name(bar.before)}`];
}

function schedule(rows, markedRank, onPick) {
  const [titles, bars, end] = [rows.map(titleOf), rows.map(barsOf), largest(rows.map((row) => row.end))];
  const [tall, left] = [clamp(Math.floor(640 / rows.length), 2, 28), clamp(largest(titles.map((title) => title.length)) * 6.2 + 12, 50, 220)];
  const x = (time) => left + (time / end) * (canvas.clientWidth - left - RIGHT);
  const canvas = surface("Each stage's passes over time", `${RULER + rows.length * tall}px`, (pen, width) => {
    const { step, values } = ticks(0, end, (width - left) / 110, { least: 1 });
    for (const value of values.filter((value) => x(value) < width - RIGHT - 30)) write(pen, moment(value, step), x(value), 8, value ? "center" : "left");
    write(pen, "bubble", width, 8, "right");
    rows.forEach((row, n) => {
      const [top, height] = [RULER + n * tall, tall - Math.floor(tall / 7)];
      const stages = stagesOf(row);
      for (const { at, time, kind, micro_batch, stage } of bars[n]) {
        const wide = x(at + time) - x(at);
        pen.globalAlpha = stages.indexOf(stage) % 2 === 1 ? 0.55 : 1;
        box(pen, COLOURS[kind] ?? "range", x(at), top, wide > 3 ? wide - 1 : wide, height);
        pen.globalAlpha = 1;
        if (kind !== "bubble" && tall > 13 && wide > 7 * `${micro_batch}`.length + 2) write(pen, `${micro_batch}`, x(at) + wide / 2, top + height / 2, "center", "text");
      }
      if (n % Math.ceil(12 / tall)) return;
      write(pen, fitted(titles[n], left - 8), left - 8, top + height / 2, "right", row.rank === markedRank ? "error" : "muted");
      write(pen, percent(row.bubble_share), width, top + height / 2, "right");
    });
  });
  const under = ({ offsetX, offsetY }) => {
    const n = Math.floor((offsetY - RULER) / tall);
    return [n, bars[n]?.find(({ at, time }) => x(at) <= offsetX && offsetX < x(at + time))];
  };
  canvas.onpointermove = (event) => {
    const [n, bar] = under(event);
    canvas.style.cursor = bar?.start == null ? "" : "pointer";
    return bar ? showTip(event, titles[n], describe(bar)) : hideTip();
  };
  canvas.onclick = (event) => {
    const [n, bar] = under(event);
    if (bar?.start != null) onPick(rows[n].rank, bar);
  };
  return canvas;
}

function summary({ schedule: name, stages, stages_per_rank, micro_batches, bubble_share, ideal_bubble_share }, areStagesKnown) {
  const parts = [`The schedule is ${name}`, stages && count(stages, "stage"), count(micro_batches, "micro-batch", "micro-batches")];
  return [
    `${parts.filter(Boolean).join(", ")}. The mean bubble is ${percent(bubble_share)}.`,
    ideal_bubble_share != null && `With equal stages and instant sends it would be ${name === "zero-bubble" ? "at most " : ""}${percent(ideal_bubble_share)}.`,
    !areStagesKnown && "The ranks' stages are not known, so the bubble after a rank's last pass is left out.",
    stages_per_rank > 1 && "Every second stage of a rank is fainter.",
    "Click a pass to see it in the timeline.",
  ].filter(Boolean).join(" ");
}

export async function pipelineOf(pipeline, stages, { params, finding, side }) {
  const steps = pipeline.steps.filter((step) => isAvailable("schedule", { side, step }));
  const step = among(params.step ?? finding?.step, steps);
  const rows = await ask("schedule", { side, step });
  const kinds = Object.entries(COLOURS).filter(([kind]) => kind === "bubble" || rows.some((row) => row.passes.some((pass) => pass.kind === kind)));
  const showPass = (rank, { start, time }) => (location.hash = link("timeline", { side, rank, step, from: start, to: start + time }));
  return card(["Pipeline", legend(kinds), select("Step", steps, step, (step) => go({ step }))],
    h("p.hint", summary(pipeline, stages.every(({ stage }) => stage != null))),
    schedule(rows, finding?.code === "slow-stage" ? finding.rank : null, showPass),
    table(stages, {
      key: "stages", page: 8,
      names: ["stage", "rank", "forward_ms", "backward_ms", "bubble_ms", "warmup_bubble_ms", "steady_bubble_ms", "cooldown_bubble_ms"],
      titles: Object.fromEntries(Object.entries(PERIODS).map(([period, name]) => [`${period}_bubble_ms`, `in the ${name}`])),
    }));
}
