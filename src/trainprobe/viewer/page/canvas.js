// A canvas that follows its size and the theme, and the scales that charts share.

import { h, hideTip } from "./dom.js";

let palette = {};

export function colour(name) {
  return (palette[name] ??= getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim());
}

export function repaintAll() {
  palette = {};
  for (const canvas of document.querySelectorAll("canvas")) canvas.paint?.();
}

export function surface(label, height, draw) {
  const canvas = h("canvas", { role: "img", "aria-label": label, style: { height }, onpointerleave: hideTip });
  canvas.paint = () => {
    const { clientWidth, clientHeight } = canvas;
    if (!clientWidth || !clientHeight) return;
    canvas.width = Math.round(clientWidth * devicePixelRatio);
    canvas.height = Math.round(clientHeight * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: `11px ${colour("sans")}`, textBaseline: "middle", lineJoin: "round" });
    draw(pen, clientWidth, clientHeight);
  };
  new ResizeObserver(canvas.paint).observe(canvas);
  return canvas;
}

export function box(pen, fill, x, y, width, height) {
  pen.fillStyle = colour(fill);
  pen.fillRect(x, y, width, height);
}

export function write(pen, text, x, y, align = "left", fill = "muted") {
  Object.assign(pen, { textAlign: align, fillStyle: colour(fill) });
  pen.fillText(text, x, y);
}

/** Letters are about 6 pixels wide; measuring thousands of labels would be slow. */
export function fitted(text, width, keepsEnd = false) {
  const room = Math.floor(width / 6.2);
  return text.length <= room ? text : room < 3 ? "" : keepsEnd ? `…${text.slice(1 - room)}` : `${text.slice(0, room - 1)}…`;
}

/** Round values between the two, about `count` of them, and the step between them. */
export function ticks(low, high, count, { least = 0, isBinary = false } = {}) {
  const rough = Math.max((high - low) / Math.max(count, 1), least) || 1;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = isBinary ? 2 ** Math.ceil(Math.log2(rough)) : power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step - 1e-9);
  return { step, values: Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step) };
}

/** The index of the last of the sorted values that is not above `value`, or -1. */
export function lastUpTo(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}
