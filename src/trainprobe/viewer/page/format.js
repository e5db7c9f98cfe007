// Amounts as people read them.

const digits = (value, count = 3) => `${Number(value.toPrecision(count))}`;

export function number(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size >= 1e7 || (size < 1e-3 && size > 0)) return value.toExponential(2).replace(/\.?0+e/, "e").replace("e+", "e");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : digits(value, 4);
}

/** A relative error. -1 stands for a difference that has no size, such as another shape. */
export const error = (value) => (value == null ? "" : value < 0 ? "differs" : value ? value.toExponential(1).replace("e+", "e") : "0");

export function duration(nanoseconds) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => Math.abs(nanoseconds) >= scale * 0.9995) ?? [1, "ns"];
  return nanoseconds ? `${digits(nanoseconds / scale)} ${unit}` : "0";
}

/** With as many digits as tell it from a moment that is `step` away. */
export function moment(nanoseconds, step) {
  const [scale, unit] = Math.max(Math.abs(nanoseconds), step) >= 1e9 ? [1e9, "s"] : [1e6, "ms"];
  return `${(nanoseconds / scale).toFixed(Math.max(0, Math.min(9, Math.ceil(Math.log10(scale / step) - 1e-9))))} ${unit}`;
}

export function bytes(size) {
  let power = 0;
  while (power < 4 && Math.abs(size) >= 999.5 * 1024 ** power) power++;
  return `${digits(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const percent = (share) => `${share < 0.1 ? (share * 100).toFixed(1) : Math.round(share * 100)}%`;
export const words = (name) => name.replaceAll("_", " ");
export const count = (amount, noun, plural = `${noun}s`) => `${amount.toLocaleString("en")} ${amount === 1 ? noun : plural}`;
export const shortPath = (path) => path.split("/").slice(-3).join("/");
export const site = (file, line) => file && shortPath(file) + (line ? `:${line}` : "");

const UNITS = [
  [/_gb_s$/, (value) => `${number(value)} GB/s`],
  [/_ms$/, (value) => duration(value * 1e6)],
  [/_us$/, (value) => duration(value * 1e3)],
  [/_ns$/, duration],
  [/_seconds$/, (value) => duration(value * 1e9)],
  [/_bytes$|^bytes$/, bytes],
];

/** A column's name ends in its unit, which its cells then show. */
export function column(name) {
  const [suffix, format] = UNITS.find(([suffix]) => suffix.test(name)) ?? [/$/, number];
  return { title: words(name.replace(suffix, "")) || "size", format };
}
