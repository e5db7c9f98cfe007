// A table that sorts and filters. With a `key`, both are kept in the address.

import { fill, h, largest, legend } from "./dom.js";
import { column, count, percent } from "./format.js";
import { current, note } from "./route.js";

const PAGE = 100;
const UNFILTERED = /(_ns|_us|_ms|bytes|^longest)$/; // their digits are not those on the screen

function compare(a, b) {
  if (a == null || b == null) return (a != null) - (b != null);
  return typeof a === "number" ? a - b : `${a}`.localeCompare(`${b}`, "en", { numeric: true });
}

/**
 * `bar` names the column that gets a bar. `cells` draws a column its own way, and `links` makes its cells lead somewhere.
 * `summary` says something about the rows that pass the filter.
 */
export function table(rows, { names = Object.keys(rows[0] ?? {}), titles = {}, cells = {}, links = {}, bar, key, filter, page = PAGE, classOf, summary } = {}) {
  const params = key ? current().params : {};
  let [sort, shown] = [params[`${key}.sort`] ?? "", page];
  names = names.filter((name) => cells[name] || rows.some((row) => row[name] != null && row[name] !== ""));
  const isNumber = Object.fromEntries(names.map((name) => [name, !cells[name] && rows.some((row) => typeof row[name] === "number")]));
  const most = largest(rows.map((row) => Math.abs(row[bar]))) || 1;
  const isSigned = bar?.startsWith("change");
  const [head, body, foot, sum] = [h("tr"), h("tbody"), h("div.more"), h("span.sum")];
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", value: filter ?? params[`${key}.filter`], oninput: () => change() });

  function cell(row, name) {
    const value = row[name];
    if (!isNumber[name]) return h("td", { title: !cells[name] && value }, cells[name]?.(row) ?? value);
    const text = value == null ? "–" : (name.startsWith("change") && value > 0 ? "+" : "") + column(name).format(value);
    if (name !== bar) return h("td.number", (value != null && links[name]?.(row, text)) || text);
    const meter = h(`i.${isSigned ? (value > 0 ? "worse" : "better") : ""}`, { style: { width: percent(Math.abs(value) / most) } });
    return h("td.number.barred", h("div", h("span", text), h("span.meter", meter)));
  }

  function heading(name) {
    const order = sort === name ? "ascending" : sort === `-${name}` ? "descending" : null;
    const next = order === "descending" || (!order && !isNumber[name]) ? name : `-${name}`;
    const onclick = () => {
      sort = next;
      change();
      head.children[names.indexOf(name)].firstChild.focus();
    };
    return h(`th.${isNumber[name] ? (name === bar ? "barred" : "number") : ""}`, { scope: "col", "aria-sort": order }, h("button", { onclick }, titles[name] ?? column(name).title));
  }

  function change() {
    if (key) note({ [`${key}.sort`]: sort, [`${key}.filter`]: search.value });
    draw();
  }

  function draw() {
    const [wanted, by] = [search.value.toLowerCase(), sort.replace(/^-/, "")];
    const kept = rows.filter((row) => !wanted || Object.entries(row).some(([name, value]) => !UNFILTERED.test(name) && `${value ?? ""}`.toLowerCase().includes(wanted)));
    if (by) kept.sort((a, b) => compare(a[by], b[by]) * (by === sort ? 1 : -1));
    fill(sum, summary?.(kept));
    fill(head, names.map(heading));
    fill(body, kept.slice(0, shown).map((row) => h(`tr.${classOf?.(row) ?? ""}`, names.map((name) => cell(row, name)))));
    const onclick = () => draw((shown += 5 * PAGE));
    fill(foot, kept.length > shown && h("button", { onclick }, `Show more of ${count(kept.length, "row")}`), !kept.length && "No rows.");
  }

  draw();
  return h("div.table", key && (summary || rows.length > 12 || search.value) && search, summary && sum, h("div.scroll", h("table", h("thead", head), body)), foot);
}

/** Parts of a whole, side by side: triples of a name, an amount and a colour. */
export function stack(parts, total, format) {
  const pieces = parts.filter(([, amount]) => amount > 0).map(([name, amount, colour]) =>
    h("i", { title: `${name}: ${format(amount)}`, style: { width: `${(100 * amount) / total}%`, background: `var(--${colour})` } }));
  return h("div.stack", { role: "img", "aria-label": pieces.map((piece) => piece.title).join(", ") }, pieces);
}

export const legendOf = (parts) => legend(parts.map(([name, , colour]) => [name, colour]));
