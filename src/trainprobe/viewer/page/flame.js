// A flame graph that hangs from the top. A click zooms into a box, and one on a box above zooms out.

import { fill, h } from "./dom.js";
import { percent } from "./format.js";

const ROW = 24;

/** Each item has a `path` of names, a `size` and a `colour`. A box has the colour of most of what it holds. */
export function flame(title, items, format, focused, onFocus) {
  const make = (name, parent) => ({ name, parent, size: 0, colours: new Map(), children: new Map() });
  const top = make(title);
  for (const { path, size, colour } of items) {
    let node = top;
    for (const name of [null, ...path]) {
      if (name !== null) node = node.children.get(name) ?? node.children.set(name, make(name, node)).get(name);
      node.size += size;
      node.colours.set(colour, (node.colours.get(colour) ?? 0) + size);
    }
  }
  const element = h("div.flame");
  const lineage = (node) => (node ? [...lineage(node.parent), node] : []);

  function draw(focus) {
    const boxes = [];
    let deepest = 0;
    const add = (node, depth, left, width) => {
      const [[colour]] = [...node.colours].sort((a, b) => b[1] - a[1]);
      const text = `${node.name} · ${format(node.size)}`;
      const style = { top: `${depth * ROW}px`, left: `${left}%`, width: `${width}%`, "--colour": `var(--${node === top ? "faint" : colour})` };
      const onclick = () => {
        onFocus(lineage(node).slice(1).map((own) => own.name));
        draw(node);
        element.children[depth].focus();
      };
      boxes.push(h("button", { style, onclick, title: `${text} (${percent(node.size / top.size)})`, tabindex: width < 2 && -1 }, width > 2 && text));
      deepest = Math.max(deepest, depth);
    };
    const descend = (node, depth, left) => {
      for (const child of [...node.children.values()].sort((a, b) => b.size - a.size)) {
        const width = (100 * child.size) / focus.size;
        if (width < 0.15) break;
        add(child, depth, left, width);
        descend(child, depth + 1, left);
        left += width;
      }
    };
    lineage(focus).forEach((node, depth) => add(node, depth, 0, 100));
    descend(focus, boxes.length, 0);
    fill(element, boxes).style.height = `${(deepest + 1) * ROW}px`;
  }

  if (items.length) draw(focused.reduce((node, name) => node.children.get(name) ?? node, top));
  return element;
}
