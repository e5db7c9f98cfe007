// Building elements. Text only ever becomes a text node, so nothing that a run holds is read as markup.

const SVG = new Set(["svg", "path", "defs", "marker"]);

/** h("a.big", {href}, "text", child). `on…` are listeners; null, false and "" children are left out. */
export function h(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name === "style") for (const [key, text] of Object.entries(value)) element.style.setProperty(key, text);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(9).filter((child) => child != null && child !== false && child !== ""));
  return element;
}

export const px = (box) => Object.fromEntries(Object.entries(box).map(([name, size]) => [name, `${size}px`]));
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const largest = (values, start = 0) => values.reduce((most, value) => (value > most ? value : most), start);

export function card(title, ...children) {
  const [name, ...tools] = [title].flat();
  return h("section.card", { "aria-label": name }, h("header", h("h2", name), tools), children);
}

/** Pairs of a name and a value. Those with no value are left out. */
export function facts(pairs) {
  const shown = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return h("dl.facts", shown.map(([name, value]) => [h("dt", name), h("dd", value)]));
}

export function figures(triples) {
  const shown = triples.filter(([, value]) => value != null);
  return h("div.figures", shown.map(([name, value, remark]) => h("div.figure", h("span", name), h("strong", value), h("small", remark))));
}

export function legend(pairs) {
  return h("div.legend", pairs.map(([name, colour]) => h("span", h("i", { style: { background: `var(--${colour})` } }), name)));
}

/** Choices are values, or pairs of a value and its name. With only one there is nothing to choose. */
export function select(name, choices, chosen, onChange) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const options = pairs.map(([value, text]) => h("option", { value, selected: `${value}` === `${chosen}` }, `${text}`));
  const menu = h("select", { "aria-label": name, onchange: (event) => onChange(event.target.value) }, options);
  return pairs.length > 1 && h("label.field", name, menu);
}

export function tabs(name, pairs, chosen, onChange) {
  const buttons = pairs.map(([value, text]) => h("button", { "aria-pressed": `${value === chosen}`, onclick: () => onChange(value) }, text));
  return pairs.length > 1 && h("div.tabs", { role: "group", "aria-label": name }, buttons);
}

export function empty(title, text, ...commands) {
  return h("div.empty", h("h2", title), text && h("p", text), commands.map((command) => h("pre", command)));
}

const tip = h("div.tip", { role: "tooltip", hidden: true });

export function showTip(event, ...lines) {
  document.body.append(fill(tip, lines.flat().filter(Boolean).map((line) => h("div", line))));
  tip.hidden = false;
  const fitted = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tip.style.translate = `${fitted(event.clientX, tip.offsetWidth, innerWidth)}px ${fitted(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

export function hideTip() {
  tip.hidden = true;
}
