// A grid of values by colour.

import { box, colour, fitted, surface, write } from "./canvas.js";
import { clamp, h, hideTip, largest, showTip } from "./dom.js";

const channels = (name) => [1, 3, 5].map((at) => parseInt(colour(name).slice(at, at + 2), 16));

function mixed(stops, share) {
  const at = clamp(share, 0, 0.9999) * (stops.length - 1);
  const [from, to] = stops.slice(Math.floor(at));
  return `rgb(${from.map((value, n) => Math.round(value + (to[n] - value) * (at % 1)))})`;
}

/** JSON has no NaN, so an answer spells it out. */
export const numbers = (rows) => rows.map((row) => row.map((value) => (value == null ? null : Number(value))));

/** From the lowest to the highest, logarithmic if they are positive and far apart. */
export function rising(values, format, { fromZero = false } = {}) {
  const sizes = values.flat().filter(Boolean);
  const high = largest(sizes, sizes[0] ?? 1);
  const least = sizes.reduce((low, value) => Math.min(low, value), high);
  const low = fromZero ? 0 : least < 0 ? least : Math.max(least, high * 1e-12);
  const spread = low > 0 && high > 20 * low ? Math.log : Number;
  const share = (value) => (high > low ? (spread(Math.max(value, low)) - spread(low)) / (spread(high) - spread(low)) : 0.5);
  return { stops: ["heat-0", "heat-1", "heat-2", "heat-3"], share, ends: [format(low), format(high)] };
}

/** For ratios, with 1 in the middle. */
export function diverging(values, format) {
  const reach = clamp(largest(values.flat().filter((value) => value > 0).map((value) => Math.abs(Math.log(value)))), 0.01, Math.log(100));
  const ends = [-reach, reach].map((power) => `${format(Math.exp(power))}×`);
  return { stops: ["accent", "sunken", "inherited"], share: (value) => 0.5 + Math.log(Math.max(value, 0)) / reach / 2, ends };
}

/** A value of null is missing, and NaN is not finite. */
export function heatmap({ label, rows, columns, values, scale, describe, onPick, marked = () => ({}), rowHeight = 12, columnWidth = Infinity, cellText }) {
  const tall = clamp(Math.floor(900 / rows.length), Math.min(3, 16000 / rows.length), rowHeight);
  const [left, top] = [clamp(largest(rows.map((name) => name.length)) * 6.2 + 14, 50, 270), 20];
  let wide = 1;
  const canvas = surface(label, `${top + rows.length * tall + 2}px`, (pen, width) => {
    wide = Math.min((width - left) / columns.length, columnWidth);
    const [stops, gap, mark] = [scale.stops.map(channels), Number(Math.min(wide, tall) >= 8), marked()];
    values.forEach((row, y) => {
      row.forEach((value, x) => {
        if (value == null) return;
        const [from, to] = [Math.round(x * wide), Math.round((x + 1) * wide)];
        pen.fillStyle = Number.isNaN(value) ? colour("error") : mixed(stops, scale.share(value));
        pen.fillRect(left + from, top + y * tall, to - from - gap, Math.ceil(tall) - gap);
        const ink = scale.share(value) > 0.55 ? "surface" : "text";
        if (cellText && wide > 48 && tall > 13) write(pen, cellText(value), left + (x + 0.5) * wide, top + (y + 0.5) * tall, "center", ink);
      });
      const every = Math.ceil(12 / tall);
      if (y === mark.row || (y % every === 0 && !(Math.abs(y - mark.row) < every))) {
        write(pen, fitted(rows[y], left - 8, true), left - 8, top + (y + 0.5) * tall, "right", y === mark.row ? "text" : "muted");
      }
    });
    const every = Math.ceil(Math.min(largest(columns.map((name) => name.length)) * 6.2 + 18, 120) / wide);
    columns.forEach((name, x) => x % every || write(pen, fitted(name, every * wide), left + (x + 0.5) * wide, 9, "center"));
    pen.strokeStyle = colour("text");
    if (mark.row >= 0) pen.strokeRect(left - 0.5, top + mark.row * tall - 0.5, columns.length * wide, tall);
    if (mark.column >= 0) box(pen, "error", left + mark.column * wide, top - 4, Math.max(wide - gap, 3), 3);
  });
  const cellAt = (event) => [Math.floor((event.offsetY - top) / tall), Math.floor((event.offsetX - left) / wide)];
  canvas.onpointermove = (event) => {
    const [row, column] = cellAt(event);
    if (values[row]?.[column] != null) showTip(event, describe(row, column));
    else hideTip();
  };
  canvas.onclick = (event) => cellAt(event)[0] in rows && onPick?.(...cellAt(event));
  const ramp = h("i.ramp", { style: { background: `linear-gradient(90deg, ${scale.stops.map((name) => `var(--${name})`)})` } });
  const hasFault = values.some((row) => row.some(Number.isNaN));
  const key = h("div.legend", h("span", scale.ends[0], ramp, scale.ends[1]), hasFault && h("span", h("i.fault"), "NaN or Inf"));
  return Object.assign(h("div.heatmap", canvas, key), { paint: canvas.paint });
}
