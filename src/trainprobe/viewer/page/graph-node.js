// The panel beside the graph: one node's tensors, arguments and source.

import { ask } from "./api.js";
import { facts, h } from "./dom.js";
import { count, error, number, site } from "./format.js";

const PAGE = 128;
const NAMES = ["benchmark", "target"];

function tensor(own, other) {
  const differs = (name) => (other && `${own[name]}` !== `${other[name]}` ? "changed" : "");
  const faults = [own.nans > 0 && `${number(own.nans)} NaN`, own.infs > 0 && `${number(own.infs)} Inf`].filter(Boolean);
  return h("div.tensor",
    h(`code.${differs("dtype")}`, own.dtype), h(`code.${differs("shape")}`, `[${own.shape.join(", ")}]`),
    "norm" in own && h("span", `norm ${number(own.norm)}, largest ${number(own.absmax)}`),
    faults.length > 0 && h("strong.changed", faults.join(", ")));
}

function tensors(title, bench, target) {
  const shown = target ?? bench;
  const others = bench && target ? [...bench] : [];
  const items = shown.map((own, n) => {
    const at = others.findIndex((other) => other.name === own.name);
    const [other] = at >= 0 ? others.splice(at, 1) : bench?.length === shown.length && target ? [bench[n]] : [];
    const size = typeof own.error === "string" ? `other ${own.error}` : own.error != null && `error ${error(own.error)}`;
    const lines = other ? facts([["benchmark", tensor(other, own)], ["target", tensor(own, other)]]) : tensor(own);
    return h("li", h("div.between", h("strong", own.name || (shown.length > 1 ? `${n}` : "tensor")), h("span", size)), lines);
  });
  return items.length > 0 && [h("h3", title), h("ul.tensors", items)];
}

function argumentsOf(calls) {
  const names = [...new Set(calls.flatMap((call) => Object.keys(call.arguments)))];
  const pairs = names.map((name) => {
    const [first, last] = [calls[0], calls.at(-1)].map((call) => call.arguments[name] ?? "not given");
    return [name, first === last ? h("code", last) : h("span.changed", h("code", first), " in the benchmark, ", h("code", last), " in the target")];
  });
  return names.length > 0 && [h("h3", "Arguments"), facts(pairs)];
}

function sources(pair) {
  const places = pair.map((call) => call?.file && h("div.source", h("div", { title: call.file }, site(call.file, call.line)), call.source && h("pre", call.source)));
  const isSame = !places[0] || !places[1] || places[0].textContent === places[1].textContent;
  return places.some(Boolean) && [h("h3", "Source"), isSame ? places.findLast(Boolean) : places.map((own, side) => [h("small", NAMES[side]), own])];
}

export function describer(graph, query, floors) {
  const pages = new Map();
  return async (node, mode) => {
    const page = Math.floor(node / PAGE);
    if (!pages.has(page)) pages.set(page, await ask("nodes", { ...query, page }));
    const pair = pages.get(page)[node % PAGE];
    const [calls, [tone, word]] = [pair.filter(Boolean), graph.tone([node], mode)];
    const status = tone === "lone" ? `only in the ${NAMES[(graph.flags[node] & 3) - 1]}` : word || { inherited: "inherited", rounding: "rounding" }[tone];
    return [
      h("header", h("h2", graph.nameOf(node)), status && h(`span.chip.${tone}`, status)),
      facts([
        ["module", graph.text("module", node)],
        ["operator", [...new Set(calls.map((call) => call.op))].join(" in the benchmark; ") || graph.text("op", node)],
        ["holds", !graph.isLeaf(node) && count(graph.end[node] - node - 1, "node")],
        ["error", graph.error[node] != null && error(graph.error[node])],
        ["explained", graph.expected[node] > 0 && `${error(graph.expected[node])}, by the error of its inputs and by rounding`],
        ["detects", floors[graph.text("module", node)] > 0 && `errors from ${error(floors[graph.text("module", node)])} in this module`],
      ]),
      sources(pair),
      argumentsOf(calls),
      calls.length > 0 && ["inputs", "outputs"].map((name) => tensors(name === "inputs" ? "Inputs" : "Outputs", ...pair.map((call) => call?.[name]))),
      calls.at(-1)?.unlisted > 0 && h("p", `and ${count(calls.at(-1).unlisted, "more tensor")}`),
    ];
  };
}
