// Drawing the timeline: the ruler, the slices, and the arrows from launches to kernels.

import { box, colour, fitted, lastUpTo, ticks, write } from "./canvas.js";
import { duration, moment } from "./format.js";

export const [LANE, GROUP, RULER] = [18, 26, 28];
// By the numbers of profiling.events.Kind. Operators and kernels get one of several colours, by their names.
const KIND_COLOURS = { 2: "range", 3: "range", 4: "module", 5: "range", 6: "runtime", 7: "waiting", 8: "error", 11: "collective", 12: "copy", 14: "waiting" };
export const LEGEND = [["operator or kernel", "work-0"], ["module", "module"], ["collective", "collective"], ["copy", "copy"], ["wait", "waiting"]];
const MODULE = 4;
const hues = new Map();

function colourOf(kind, name) {
  if (!hues.has(name)) hues.set(name, `work-${[...name.slice(0, 60)].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 9973, 0) % 4}`);
  return KIND_COLOURS[kind] ?? hues.get(name);
}

export const plainName = (name) => name.replace(/^(module|range|phase|mark): (.*?)( @ .*)?$/s, "$2").replace("autograd::engine::evaluate_function: ", "");

function arrow(pen, [[fromLane, fromTime], [toLane, toTime]], x, tops, scrolled) {
  if (!tops.has(fromLane) || !tops.has(toLane)) return;
  const [x0, x1] = [x(fromTime), x(toTime)];
  // From edge to edge, so that it does not run through the names.
  const down = tops.get(toLane) > tops.get(fromLane) ? 1 : -1;
  const [y0, y1] = [[fromLane, down], [toLane, -down]].map(([lane, edge]) => RULER + tops.get(lane) - scrolled + ((1 + edge) * (LANE - 1)) / 2);
  pen.beginPath();
  pen.moveTo(x0, y0);
  pen.bezierCurveTo(x0, y0 + 12 * down, x1, y1 - 18 * down, x1, y1 - 3 * down);
  pen.stroke();
  pen.beginPath();
  for (const [dx, dy] of [[0, 0], [-3, -5], [3, -5]]) pen.lineTo(x1 + dx, y1 + dy * down);
  pen.fill();
}

function drawLane(pen, lane, names, top, width, x, { start, end, sought }) {
  for (let n = Math.max(0, lastUpTo(lane.start, start)); n < lane.start.length && lane.start[n] <= end; n++) {
    const [left, right] = [Math.max(x(lane.start[n]), -1), Math.min(x(lane.start[n] + lane.duration[n]), width + 1)];
    const name = names[lane.name[n]];
    pen.globalAlpha = sought && !name.toLowerCase().includes(sought) ? 0.25 : 1;
    box(pen, colourOf(lane.kind[n], name), left, top, right < 0 ? 0 : right - left > 3 ? right - left - 1 : Math.max(right - left, 1), LANE - 1);
    if (right - left > 26 && lane.count[n] === 1) write(pen, fitted(plainName(name), right - left - 8, lane.kind[n] === MODULE), left + 4, top + LANE / 2, "left", "text");
  }
  pen.globalAlpha = 1;
}

export function draw(pen, width, height, state) {
  const { start, end, slices, tops, scrolled, event, range } = state;
  const x = (time) => ((time - start) / (end - start)) * width;
  const { step, values } = ticks(start, end, width / 130, { least: 1 });
  for (const value of values) box(pen, "grid", Math.round(x(value)), RULER, 1, height);
  for (const group of state.groups) {
    const top = RULER + group.top - scrolled;
    if (top < -GROUP || top > height) continue;
    box(pen, "sunken", 0, top, width, GROUP - 3);
    for (const [number, from, to] of group.steps.filter(([, from, to]) => to > start && from < end)) {
      box(pen, "faint", x(from), top, 1, GROUP - 3);
      const left = Math.max(x(from), 0) + 6;
      write(pen, fitted(`step ${number} · ${duration(to - from)}`, x(to) - left), left, top + GROUP / 2 - 1);
    }
  }
  for (const [key, lane] of Object.entries(slices.lanes)) {
    const top = RULER + tops.get(key) - scrolled;
    if (top > 0 && top < height) drawLane(pen, lane, slices.names[key.split(".")[0]], top, width, x, state);
  }
  Object.assign(pen, { strokeStyle: colour("muted"), fillStyle: colour("muted"), globalAlpha: 0.5 });
  for (const own of slices.arrows) if (own[0][1] >= start) arrow(pen, own, x, tops, scrolled);
  Object.assign(pen, { strokeStyle: colour("text"), fillStyle: colour("text"), globalAlpha: 1, lineWidth: 1.5 });
  for (const own of event?.arrows ?? []) arrow(pen, own, x, tops, scrolled);
  if (event && tops.has(event.lane)) {
    const [left, right] = [Math.max(x(event.start), -4), Math.min(x(event.start + event.duration), width + 4)];
    pen.strokeRect(left, RULER + tops.get(event.lane) - scrolled - 0.5, right - left || 1, LANE);
  }
  box(pen, "surface", 0, 0, width, RULER);
  box(pen, "line", 0, RULER - 1, width, 1);
  for (const value of values) write(pen, moment(value, step), x(value) + 4, RULER / 2);
  if (range) box(pen, "chosen", x(range[0]), 0, x(range[1]) - x(range[0]), height);
}

/** The slice at a point, within a few pixels. */
export function sliceAt(x, y, width, { start, end, slices, tops, scrolled }) {
  const [time, slack] = [start + (x / width) * (end - start), (2 / width) * (end - start)];
  const [key] = [...tops].find(([, top]) => y > RULER && y - RULER + scrolled >= top && y - RULER + scrolled < top + LANE) ?? [];
  const lane = slices.lanes[key];
  const before = lane && lastUpTo(lane.start, time);
  const n = lane && [before, before + 1].find((n) => lane.start[n] - slack <= time && time <= lane.start[n] + lane.duration[n] + slack);
  return n == null ? null : sliceOf(slices, key, n);
}

export function sliceOf({ lanes, names }, lane, n) {
  const source = Number(lane.split(".")[0]);
  return { source, lane, ...Object.fromEntries(Object.entries(lanes[lane]).map(([name, values]) => [name, values[n]])), name: names[source][lanes[lane].name[n]] };
}
