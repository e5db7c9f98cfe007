// The system view: ranks, threads and streams over time.

import { ask, busy, isAvailable, isReport } from "./api.js";
import { empty, facts, fill, h, legend } from "./dom.js";
import { bytes, count, duration, moment, shortPath } from "./format.js";
import { current, note, whole } from "./route.js";
import { explain, load } from "./shell.js";
import { table } from "./table.js";
import { Timeline } from "./timeline-canvas.js";
import { LEGEND, plainName } from "./timeline-picture.js";

const OPENED = 4;
const HINT = "Click an event for its details. Drag to pan, and zoom with Ctrl and the wheel, or with W and S. Drag along the ruler, or with Shift, to add up a range.";

function describe(event, follow) {
  const link = event.link && h("button.link", { onclick: () => follow(event.link.row) }, event.link.name);
  return [
    h("header", h("h2", plainName(event.name)), event.kind && h("span.chip", event.kind)),
    h("div.columns",
      facts([["duration", duration(event.duration)], ["start", moment(event.start, 1000)], ["step", event.step != null && `${event.step}`], ["phase", event.phase !== "other" && event.phase]]),
      facts([["module", event.module], ["source", event.site && shortPath(event.site)], [event.is_device ? "launched by" : "launches", link], ["core", event.core]]),
      facts([["shapes", event.shapes], ["dtypes", event.dtypes], ["formats", event.formats], ["group", event.group], ["size", event.size > 0 && bytes(event.size)]])),
  ];
}

export async function show({ root, params, finding, side, sides, keys, whenShown, signal }) {
  const { groups } = await ask("timeline", { side });
  if (!groups.length) return root.append(empty("This profile holds only totals, and no events.", "Collect them with:", "trainprobe profile -o RUN -- COMMAND"));
  const [panel, tally] = [h("section.below", { "aria-label": "Details" }), h("output")];
  let noting = null;
  const noteWindow = () => signal.aborted || note({ from: Math.round(timeline.start), to: Math.round(timeline.end) });
  const timeline = new Timeline(groups, side, {
    moved: () => (noting ??= setTimeout(() => noteWindow((noting = null)), 150)), // browsers limit changes of the address
    failed: (problem) => fill(panel, explain(problem)),
    chose: (slice) => (slice?.count > 1 && !isReport ? around(slice, 8) : slice ? choose(slice) : clear()),
    selected: addUp,
  });
  const around = ({ start, duration }, room) => timeline.look(start - duration * room, start + duration * (1 + room));

  function mark(event, range) {
    Object.assign(timeline, { event, range });
    noteWindow();
    note({ event: event?.lane && `${event.source}.${event.row}`, range: range?.map(Math.round).join("_") });
    timeline.canvas.paint();
  }

  function clear() {
    mark();
    return load(panel, async () => h("p.hint", HINT));
  }

  function choose(slice, { goesThere = false } = {}) {
    return load(panel, async () => {
      const event = isReport || slice.lane ? slice : await ask("event", { side, source: slice.source, row: slice.row });
      mark(event);
      if (goesThere) {
        await timeline.reveal(event);
        const span = timeline.end - timeline.start;
        if (event.start < timeline.start || event.start + event.duration > timeline.end || event.duration < span / 500) await around(event, 6);
      }
      return describe(event, (row) => choose({ source: event.source, row }, { goesThere: true }));
    });
  }

  function addUp(range) {
    mark(null, range);
    return load(panel, async () => {
      const rows = timeline.sources ? await ask("totals", { side, sources: timeline.sources, start: Math.floor(range[0]), end: Math.ceil(range[1]) }) : [];
      const title = `${duration(range[1] - range[0])} of ${count(new Set(groups.filter((group) => group.isOpen).map((group) => group.rank)).size, "open rank")}`;
      return [h("header", h("h2", title)), table(rows, { names: ["name", "on", "calls", "time_ns", "self_ns"], bar: "self_ns", titles: { self_ns: "self time" }, cells: { name: (row) => plainName(row.name) } })];
    });
  }

  /** The matches stand out, in a report too; the server finds the next one. */
  function highlight() {
    timeline.sought = search.value.trim().toLowerCase();
    note({ search: search.value.trim() });
    fill(tally);
    timeline.canvas.paint();
  }

  async function next(by) {
    if (!timeline.sought || !timeline.sources || isReport) return;
    const isOnMatch = timeline.event?.name.toLowerCase().includes(timeline.sought);
    const from = isOnMatch && next.sought === timeline.sought ? { after: -(2 ** 53), skip: next.place + by } : { after: Math.floor(timeline.start), skip: 0 };
    const found = await ask("search", { side, sources: timeline.sources, text: timeline.sought, ...from });
    Object.assign(next, { place: found.place, sought: timeline.sought });
    fill(tally, found.count ? `${(found.place + 1).toLocaleString("en")} of ${found.count.toLocaleString("en")}` : "no match");
    if (found.count) await choose(found.event, { goesThere: true });
  }

  const onkeydown = (event) => event.key === "Enter" && busy(() => next(event.shiftKey ? -1 : 1)).catch(timeline.listener.failed);
  const search = h("input", { type: "search", placeholder: "Find an event", "aria-label": "Search", value: params.search ?? (params.from ? null : finding?.op), oninput: highlight, onkeydown });
  const fit = () => (timeline.event ? around(timeline.event, 0.1) : timeline.look(...timeline.extent));
  const button = (text, name, onclick) => h("button", { onclick, "aria-label": name, title: name }, text);
  root.append(
    h("div.toolbar", sides,
      h("div.tabs", button("−", "Zoom out", () => timeline.zoom(2)), button("+", "Zoom in", () => timeline.zoom(0.5)), button("All", "Show everything", () => timeline.look(...timeline.extent))),
      legend(LEGEND), h("span.spacer"), tally, search),
    timeline.element, panel);
  const pan = { a: () => timeline.pan(-0.2), d: () => timeline.pan(0.2) };
  keys({ ...pan, ArrowLeft: pan.a, ArrowRight: pan.d, w: () => timeline.zoom(0.5), s: () => timeline.zoom(2), f: fit, r: () => addUp([timeline.start, timeline.end]), Escape: clear });

  const holdsStep = (group) => group.steps.some(([step]) => step === finding?.step);
  const focus = groups.find((group) => group.rank === whole(params.rank, finding?.rank) && (finding?.step == null || holdsStep(group)));
  const first = [focus, ...groups.slice(0, OPENED)].filter((group) => group && isAvailable("tracks", { side, source: group.source }));
  await Promise.all([...new Set(first)].map((group) => timeline.open(group)));
  whenShown(async () => {
    const [, from, to] = focus?.steps.find(([step]) => step === finding?.step) ?? [null, ...timeline.extent];
    const [[source, row], range] = [current().params.event?.split(".") ?? [], params.range?.split("_").map(Number)];
    Object.assign(timeline, { start: whole(params.from, from), end: whole(params.to, to) });
    timeline.end = Math.max(timeline.end, timeline.start + 1);
    highlight();
    timeline.arrange();
    timeline.element.scrollTop = focus?.top ?? 0;
    await Promise.all([timeline.moved(), row && !isReport ? choose({ source, row }) : range?.length === 2 ? addUp(range) : clear()]);
  });
}
