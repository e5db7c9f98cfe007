// An inference service: each request's life, the batches, and the latencies.

import { ask } from "./api.js";
import { box, surface, ticks, write } from "./canvas.js";
import { card, clamp, empty, figures, h, hideTip, largest, legend, showTip } from "./dom.js";
import { duration, moment, number } from "./format.js";
import { MARGIN, plot } from "./plot.js";
import { table } from "./table.js";

export const MARKING = [
  "There are no requests of an inference service here.",
  'with trainprobe.span("serve: prefill=7,8"): ...    # and arrive=, decode=, finish=',
  "trainprobe profile -o RUN --steps all -- COMMAND",
];
const STAGES = [["queueing", "arrived", "prefill_start", "faint"], ["prefill", "prefill_start", "first_token", "series-1"], ["decode", "first_token", "finished", "series-0"]];
const BATCH_COLOURS = { decode: "series-0", prefill: "series-1", mixed: "series-2" };

const rowsOf = (columns) => Object.values(columns)[0].map((_, n) => Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, values[n]])));
const between = (request, from, to) => (request[from] == null || request[to] == null ? null : request[to] - request[from]);

/** A row for each request, in order of arrival. */
function lives(requests, end) {
  const tall = clamp(420 / requests.length, 0, 12);
  const height = MARGIN.bottom + 6 + Math.ceil(tall * requests.length);
  const canvas = surface("Each request's queueing, prefill and decode over time", `${height}px`, (pen, width) => {
    const x = (time) => MARGIN.left + (time / end) * (width - MARGIN.left - MARGIN.right);
    const { step, values } = ticks(0, end, (width - MARGIN.left - MARGIN.right) / 100, { least: 1 });
    for (const value of values) {
      box(pen, "grid", Math.round(x(value)), 0, 1, height - MARGIN.bottom);
      write(pen, moment(value, step), Math.min(x(value), width - 24), height - 9, "center");
    }
    requests.forEach((request, n) => {
      if (n % Math.ceil(12 / tall) === 0) write(pen, request.name.slice(-9), MARGIN.left - 8, 2 + Math.max(tall, 8) / 2 + n * tall, "right");
      const known = STAGES.filter(([, from, to]) => between(request, from, to) != null);
      for (const [, from, to, colour] of known.length ? known : [["", "arrived", "finished", "faint"]]) {
        box(pen, colour, x(request[from]), 2 + n * tall, Math.max(x(request[to] ?? end) - x(request[from]), 1), tall > 4 ? tall - 2 : Math.max(tall, 1));
      }
    });
  });
  canvas.onpointermove = (event) => {
    const request = requests[Math.floor((event.offsetY - 2) / tall)];
    if (!request) return hideTip();
    showTip(event, `request ${request.name}`, STAGES.map(([name, from, to]) => between(request, from, to) != null && `${name} ${duration(between(request, from, to))}`));
  };
  return canvas;
}

function sizes(batches, end) {
  const kinds = Object.keys(BATCH_COLOURS).filter((kind) => batches.some((batch) => batch.kind === kind));
  const series = kinds.map((kind) => {
    const own = batches.filter((batch) => batch.kind === kind);
    return { own, x: own.map((batch) => batch.start), y: own.map((batch) => batch.size), colour: BATCH_COLOURS[kind], style: "dots", radius: 3 };
  });
  const describe = ({ own }, n) => [`${own[n].kind} of ${own[n].size}`, duration(own[n].end - own[n].start)];
  return card(["Batch size", legend(kinds.map((kind) => [kind, BATCH_COLOURS[kind]]))],
    plot({ label: "Batch size over time", height: 150, series, range: [0, end], fromZero: true, yTicks: { least: 1 }, xFormat: moment, describe }));
}

export async function show({ root, side, sides }) {
  const service = await ask("service", { side });
  if (sides) root.append(h("div.toolbar", sides));
  if (!service) return root.append(empty(MARKING[0], "Collect them with:", ...MARKING.slice(1)));
  const [requests, batches] = [rowsOf(service.requests), rowsOf(service.batches)];
  const end = largest([service.requests.arrived, service.requests.first_token, service.requests.finished, service.batches.end].flat()) || 1;
  const tokens = requests.reduce((sum, request) => sum + request.output_tokens, 0);
  const latencies = Object.entries(service.latencies).map(([latency, { count, ...times }]) =>
    ({ latency, requests: count, ...Object.fromEntries(Object.entries(times).map(([name, time]) => [`${name}_ns`, time])) }));
  const listed = requests.map((request) => ({
    request: request.name, arrived_ns: request.arrived, ...Object.fromEntries(STAGES.map(([name, from, to]) => [`${name}_ns`, between(request, from, to)])),
    whole_ns: between(request, "arrived", "finished"), input_tokens: request.input_tokens, output_tokens: request.output_tokens,
  }));
  root.append(...[
    figures([
      ["Requests", number(requests.length || null), `from ${service.source}`],
      ["Batches", number(batches.length || null), batches.length > 0 && `${(batches.reduce((sum, batch) => sum + batch.size, 0) / batches.length).toFixed(1)} requests on average`],
      ["Tokens per second", tokens ? number(Math.round((tokens / end) * 1e9)) : null, `over ${duration(end)}`],
    ]),
    latencies.length > 0 && card("Latency", table(latencies)),
    requests.length > 0 && card(["Requests over time", legend(STAGES.map(([name, , , colour]) => [name, colour]))], lives(requests, end)),
    batches.length > 0 && sizes(batches, end),
    requests.length > 0 && card("Requests", table(listed, { key: "requests", bar: "whole_ns", page: 25 })),
  ].filter(Boolean));
}
