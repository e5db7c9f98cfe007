// The rows in view as boxes and arrows: a column for each run, and the errors between them.

import { lastUpTo } from "./canvas.js";
import { clamp, h, px } from "./dom.js";
import { error, number } from "./format.js";

const [NODE, GAP, HEAD, FOOT, INDENT, MIDDLE] = [28, 14, 30, 8, 8, 96];

/** From 0 at float32's rounding to 1 at an error of 10%. */
const level = (size) => (size < 0 ? 1 : size ? clamp((Math.log10(size) + 8) / 7, 0.05, 1) : 0);

export function geometry(graph, room) {
  const sides = graph.is_paired ? [0, 1] : [1];
  const column = clamp((room - MIDDLE - 32) / sides.length, 250, 430);
  const lefts = [0, graph.is_paired ? column + MIDDLE : 0];
  return { sides, column, lefts, node: Math.min(column - 96, 250), width: column * sides.length + MIDDLE };
}

function stackRows(rows) {
  let y = 8;
  for (const row of rows) {
    if (row.type === "end") row.row.height = y - GAP + FOOT - row.row.y;
    else Object.assign(row, { y, height: NODE });
    y += row.type === "open" ? HEAD : row.type === "end" ? FOOT : NODE + GAP;
  }
  return y;
}

/** Pairs of rows, each once, with the shorter ones first so that they get the inner lanes. */
function flows(graph, side, solid) {
  const [firsts, pairs, edges] = [solid.map((row) => row.members[0]), new Set(), graph.edges[side]];
  for (let n = 0; n < edges.length; n += 2) {
    const [from, to] = [lastUpTo(firsts, edges[n]), lastUpTo(firsts, edges[n + 1])];
    if (from !== to) pairs.add(from * solid.length + to);
  }
  const span = ([from, to]) => Math.abs(to - from);
  return [...pairs].map((pair) => [Math.floor(pair / solid.length), pair % solid.length]).sort((a, b) => span(a) - span(b));
}

function arrows(graph, side, rows, shape, chosen) {
  const solid = rows.filter((row) => row.type === "more" || (!["open", "end"].includes(row.type) && graph.flags[row.node] & (1 << side)));
  const [centre, lanes] = [shape.lefts[side] + shape.column / 2, new Uint16Array(solid.length)];
  return flows(graph, side, solid).map(([from, to]) => {
    const [a, b] = [solid[from], solid[to]];
    let path = `M${centre} ${a.y + NODE}V${b.y - 1}`;
    if (to !== from + 1) {
      const passed = lanes.subarray(Math.min(from, to), Math.max(from, to));
      const taken = passed.reduce((all, used) => all | used, 0);
      const lane = Math.min(Math.log2((taken + 1) & ~taken), 7); // the first free one
      passed.forEach((used, n) => (passed[n] = used | (1 << lane)));
      const [edge, down] = [centre + shape.node / 2, Math.sign(to - from)];
      const [far, top, bottom] = [edge + 13 + lane * 5, a.y + NODE / 2 + 4, b.y + NODE / 2 - 4];
      path = `M${edge} ${top}Q${far} ${top} ${far} ${top + 10 * down}V${bottom - 8 * down}Q${far} ${bottom} ${far - 6} ${bottom}H${edge + 1}`;
    }
    return h(`path.flow.${[a, b].some((row) => row.node === chosen) ? "near" : ""}`, { d: path, "marker-end": "url(#head)" });
  });
}

function boxOf(graph, row, side, shape, mode, chosen, onPress) {
  const { type, node, members, depth } = row;
  const width = type === "open" ? Math.max(shape.column - 2 * INDENT * depth, shape.node + 12) : shape.node;
  const place = px({ left: shape.lefts[side] + (shape.column - width) / 2, top: row.y, width, height: row.height });
  if (type !== "more" && !(graph.flags[node] & (1 << side))) return type !== "open" && h("div.node.absent", { style: place });
  let [tone, word] = type === "more" ? ["plain"] : graph.tone(members, mode);
  // The benchmark is what the target is judged by, so only a fault's place is marked in it.
  const isMuted = !side && (mode !== "error" || !["origin", "lone"].includes(tone)) && graph.flags[node] & 2;
  if (isMuted) [tone, word] = [mode !== "error" || type === "open" ? "plain" : tone === "holds" ? "inherited" : tone, ""];
  const [label, kind] = [graph.labelOf(row), graph.text("op", node).split(".").at(-1)];
  const remark = type === "fold" ? `×${members.length}` : ["open", "closed"].includes(type) && kind !== label && kind;
  const attributes = {
    role: "treeitem",
    id: `node-${side}-${node}`,
    title: [graph.text("module", node), graph.text("op", node)].filter(Boolean).join("\n"),
    "aria-level": depth + 1,
    "aria-selected": `${node === chosen && type !== "more"}`,
    "aria-expanded": type !== "leaf" && `${type === "open"}`,
    "data-side": side ? "target" : "bench",
    onclick: () => onPress(row),
  };
  const text = [h("span.name", label), h("small", remark), type !== "open" && word && h("em", word)];
  const style = { ...place, "--level": mode === "error" ? level(graph.errorOf(members)) : 0.6 };
  return type === "open" ? h(`div.frame.${tone}`, { style }, h("div.title", attributes, text)) : h(`div.node.${type}.${tone}`, { ...attributes, style }, text);
}

function gauge(graph, row, shape, mode) {
  const size = graph.is_paired && mode === "error" ? graph.errorOf(row.members) : null;
  const text = graph.is_paired && mode === "error" ? error(size) : graph.largest[row.node] != null && number(graph.largest[row.node]);
  const [tone] = graph.tone(row.members, mode);
  const style = px({ left: shape.column + 14, top: row.y, width: MIDDLE - 28 });
  return h(`div.gauge.${tone}`, { style }, text, Boolean(size) && h("i", { style: { width: `${level(size) * 100}%` } }));
}

export function picture(graph, rows, shape, mode, chosen, onPress) {
  const height = stackRows(rows);
  const drawn = rows.filter((row) => row.type !== "end");
  const head = h("marker", { id: "head", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6, markerUnits: "userSpaceOnUse", orient: "auto" }, h("path", { d: "M0 0L6 3L0 6z" }));
  return h("div.picture", { style: px({ width: shape.width, height }) },
    shape.sides.map((side) => drawn.map((row) => boxOf(graph, row, side, shape, mode, chosen, onPress))),
    drawn.filter((row) => !["open", "more"].includes(row.type)).map((row) => gauge(graph, row, shape, mode)),
    h("svg", { width: shape.width, height, "aria-hidden": "true" }, h("defs", head), shape.sides.map((side) => arrows(graph, side, rows, shape, chosen))));
}
