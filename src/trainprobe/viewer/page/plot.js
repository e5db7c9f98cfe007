// Lines, stacked areas and dots on shared axes. Dragging zooms, and a double click undoes it.

import { box, colour, lastUpTo, surface, ticks, write } from "./canvas.js";
import { clamp, hideTip, showTip } from "./dom.js";
import { number } from "./format.js";

export const MARGIN = { left: 64, right: 14, top: 16, bottom: 22 };

function extent(lists, isWanted) {
  let [low, high] = [Infinity, -Infinity];
  for (const values of lists) {
    values.forEach((value, index) => {
      if (value == null || !isWanted(value, index, values)) return;
      if (value < low) low = value;
      if (value > high) high = value;
    });
  }
  return low <= high ? [low, high] : null;
}

/** On a logarithmic axis, zero has a line of its own at the bottom. */
function verticalScale({ series, log, fromZero, yTicks, aboveAll }, [left, right], height) {
  const xOf = new Map(series.map(({ x, y }) => [y, x]));
  const isShown = (value, index, y) => value < Infinity && (!log || value > 0) && xOf.get(y)[index] >= left && xOf.get(y)[index] <= right;
  let [low, high] = extent([...xOf.keys()], isShown) ?? [1, 1];
  const [top, bottom] = [MARGIN.top + (aboveAll ? 18 : 0), height - MARGIN.bottom];
  if (log) {
    const hasZero = series.some(({ y }) => y.includes(0));
    high = Math.ceil(Math.log10(high) + 1e-6);
    low = Math.max(Math.floor(Math.log10(low)), high - 40);
    const floor = bottom - (hasZero ? 18 : 0);
    const values = ticks(low, high, (floor - top) / 24, { least: 1 }).values.map((power) => 10 ** power);
    const place = (value) => (value > 0 ? floor - (Math.max(Math.log10(value) - low, 0) / (high - low)) * (floor - top) : bottom);
    return { place, values: hasZero ? [0, ...values] : values };
  }
  if (fromZero) low = 0;
  const pad = (high - low || Math.abs(high) || 1) * 0.06;
  [low, high] = [fromZero ? 0 : low - pad, high + pad];
  return { place: (value) => bottom - ((value - low) / (high - low)) * (bottom - top), values: ticks(low, high, (bottom - top) / 24, yTicks).values };
}

function drawSeries(pen, { x, y, colour: name, style, radius = 2 }, px, py, height) {
  Object.assign(pen, { strokeStyle: colour(name), fillStyle: colour(name), lineWidth: 1.5 });
  if (style === "dots") {
    const drawn = new Set();
    return x.forEach((at, n) => {
      const [left, top] = [Math.round(px(at)), Math.round(py(y[n]))];
      if (y[n] == null || drawn.has(left * 1024 + top)) return;
      drawn.add(left * 1024 + top);
      if (x.length > 3000) return pen.fillRect(left - 1, top - 1, 2, 2);
      pen.beginPath();
      pen.arc(left, top, radius, 0, 7);
      pen.fill();
    });
  }
  pen.beginPath();
  if (style === "area") pen.moveTo(px(x[0]), py(0));
  x.forEach((at, n) => {
    if (y[n] == null) return box(pen, "error", px(at) - 1, height - MARGIN.bottom - 8, 3, 8);
    if (style && n) pen.lineTo(px(at), py(y[n - 1]));
    pen[n && y[n - 1] == null ? "moveTo" : "lineTo"](px(at), py(y[n]));
  });
  if (style === "area") pen.lineTo(px(x.at(-1)), py(0));
  if (x.length === 1) pen.arc(px(x[0]), py(y[0]), 2, 0, 7);
  pen[style === "area" ? "fill" : "stroke"]();
}

/**
 * A series has sorted `x`, `y` (null where not finite), a `colour`, and a `style`: "dots", "area", "steps" or none.
 * `describe(series, index)` gives the lines of a tip, and `marks()` the vertical lines.
 * `aboveAll` names a line at the top, for the dots at Infinity.
 */
export function plot(options) {
  const { label, height = 180, series, xFormat = number, yFormat = number, marks = () => [], describe, onPick } = options;
  const all = options.range ?? extent(series.map(({ x }) => x), () => true) ?? [0, 1];
  let range = all;
  let [px, py, dragged, pointer] = [null, null, null, null];
  const canvas = surface(label, `${height}px`, (pen, width) => {
    const [inner, tall] = [width - MARGIN.left - MARGIN.right, height - MARGIN.top - MARGIN.bottom];
    const vertical = verticalScale(options, range, height);
    px = (value) => MARGIN.left + (range[1] > range[0] ? (value - range[0]) / (range[1] - range[0]) : 0.5) * inner;
    py = (value) => (value === Infinity ? MARGIN.top : vertical.place(value));
    if (options.aboveAll) write(pen, options.aboveAll, MARGIN.left - 8, MARGIN.top, "right", "error");
    for (const value of vertical.values) {
      box(pen, "grid", MARGIN.left, Math.round(py(value)), inner, 1);
      write(pen, options.log && value && yFormat === number ? `1e${Math.round(Math.log10(value))}` : yFormat(value), MARGIN.left - 8, py(value), "right");
    }
    const { step, values } = ticks(...range, inner / 100, { least: 1 });
    for (const value of values) write(pen, xFormat(value, step), Math.min(px(value), width - 24), height - 9, "center");
    pen.beginPath();
    pen.rect(MARGIN.left - 5, 0, inner + 10, height - MARGIN.bottom + 5);
    pen.clip();
    for (const own of series) drawSeries(pen, own, px, py, height);
    for (const { x, text, colour: name } of marks()) {
      box(pen, name, Math.round(px(x)), MARGIN.top - 3, 1, tall + 3);
      if (text) write(pen, text, px(x), 6, px(x) > width - 90 ? "right" : px(x) < MARGIN.left + 50 ? "left" : "center", name);
    }
    if (dragged != null) box(pen, "chosen", dragged, MARGIN.top, pointer - dragged, tall);
  });
  const valueAt = (x) => range[0] + clamp((x - MARGIN.left) / (canvas.clientWidth - MARGIN.left - MARGIN.right), 0, 1) * (range[1] - range[0]);
  const nearest = ({ offsetX, offsetY }) => {
    const candidates = series.flatMap((own) => {
      const before = lastUpTo(own.x, valueAt(offsetX));
      return [before, before + 1].filter((n) => n in own.x).map((n) => [own, n]);
    });
    const away = ([own, n]) => Math.abs(px(own.x[n]) - offsetX) + Math.abs(py(own.y[n]) - offsetY) * (own.style === "dots" ? 0.3 : 0.001);
    return candidates.sort((a, b) => away(a) - away(b))[0];
  };
  canvas.onpointerdown = (event) => {
    dragged = pointer = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    pointer = event.offsetX;
    if (dragged != null) return canvas.paint();
    const found = px && nearest(event);
    if (found) showTip(event, describe(...found));
  };
  canvas.onpointerup = (event) => {
    const from = dragged ?? pointer;
    dragged = null;
    hideTip();
    if (Math.abs(from - pointer) > 6) range = [valueAt(Math.min(from, pointer)), valueAt(Math.max(from, pointer))];
    else if (onPick && nearest(event)) onPick(...nearest(event));
    canvas.paint();
  };
  canvas.ondblclick = () => {
    range = all;
    canvas.paint();
  };
  return canvas;
}
