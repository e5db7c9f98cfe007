// The system view: ranks, threads and streams over time.

import { ask, busy, isReport } from "./api.js";
import { empty, facts, fill, h, legend } from "./dom.js";
import { withCode } from "./findings.js";
import { bytes, count, duration, moment, shortPath } from "./format.js";
import { note, remember, whole } from "./route.js";
import { explain, load } from "./shell.js";
import { table } from "./table.js";
import { Timeline } from "./timeline-canvas.js";
import { LEGEND, plainName } from "./timeline-picture.js";

const OPENED = 4;
const HINT = "Click an event for its details. Drag to pan, and zoom with Ctrl and the wheel, or with W and S.";
const ADDING = isReport ? "A range's totals need `trainprobe view`." : "Drag along the ruler, or with Shift, to add up a range.";
const numbers = (text) => text?.split("_").map(Number).filter(Number.isFinite) ?? [];

/** A report has only the slice, which may stand for several events. */
function describe(event, rank, follow) {
  const linked = (calls, between) => calls.map(({ row, name }, n) => [n > 0 && between(), h("button.link", { title: name, onclick: () => follow(row) }, plainName(name))]);
  const { callers = [], kernels } = event;
  const [operator, ...through] = callers.filter(({ name }, n) => !n || plainName(name) !== plainName(callers[n - 1].name));
  const launches = kernels?.count > 0 && [
    kernels.count > 1 && `${count(kernels.count, "kernel")} that take ${duration(kernels.time)}. The longest: `,
    linked(kernels.longest, () => h("br")),
  ];
  return [
    h("header", h("h2", event.count > 1 ? count(event.count, "event") : plainName(event.name)), !isReport && h("span.chip", event.kind), h("span.hint", `rank ${rank}`)),
    h("div.columns",
      facts([["duration", duration(event.duration)], ["start", moment(event.start, 1000)], ["step", event.step != null && `${event.step}`], ["phase", event.phase !== "other" && event.phase]]),
      facts([
        ["launched by", operator && linked([operator])], ["through", through.length > 0 && linked(through, () => " › ")], ["launches", launches],
        ["module", event.module], ["source", event.site && shortPath(event.site)],
      ]),
      facts([["shapes", event.shapes], ["dtypes", event.dtypes], ["formats", event.formats], ["core", event.core], ["group", event.group], ["size", event.size > 0 && bytes(event.size)]])),
  ];
}

/** The host and the device work at the same time, so each has its own sum. */
function sums(rows) {
  const parts = ["host", "device"].map((on) => {
    const own = rows.filter((row) => row.on === on);
    const total = (name) => own.reduce((sum, row) => sum + row[name], 0);
    return own.length > 0 && `${on}: ${count(total("calls"), "call")}, ${duration(total("self_ns"))} of self time`;
  });
  return [count(rows.length, "name"), ...parts.filter(Boolean)].join(" · ");
}

export async function show({ root, params, finding: shownFinding, side, sides, keys, whenShown, signal }) {
  const finding = side === "target" ? shownFinding : null;
  const { groups } = await ask("timeline", { side });
  if (!groups.length) return root.append(empty("This profile holds only totals, and no events.", "Collect them with:", "trainprobe profile -o RUN -- COMMAND"));
  const [panel, tally] = [h("section.below", { "aria-label": "Details" }), h("output")];
  let noting = null;
  const noteWindow = () => signal.aborted || note({ from: Math.round(timeline.start), to: Math.round(timeline.end) });
  const noteOpened = () => note({ open: timeline.sources.replaceAll(",", "_") || "none" });
  const timeline = new Timeline(groups, side, {
    moved: () => (noting ??= setTimeout(() => noteWindow((noting = null)), 150)), // browsers limit changes of the address
    failed: (problem) => fill(panel, explain(problem)),
    chose: (slice) => (slice?.count > 1 && !isReport ? around(slice, 8) : slice ? choose(slice, { stays: true }) : clear()),
    selected: addUp,
    toggled: () => (timeline.range ? addUp(timeline.range) : noteOpened()),
  });
  const around = ({ start, duration }, room) => timeline.look(start - duration * room, start + duration * (1 + room));

  function mark(event, range) {
    Object.assign(timeline, { event, range });
    noteWindow();
    note({ at: null, event: event && `${event.source}.${event.row}`, range: range?.join("_") });
    if (event || range) noteOpened();
    timeline.canvas.paint();
  }

  function clear() {
    mark();
    return load(panel, async () => h("p.hint", withCode(`${HINT} ${ADDING}`)));
  }

  /** `stays` keeps the window; otherwise it goes to an event that is out of sight. */
  async function choose(slice, { stays = false } = {}) {
    await load(panel, async () => {
      const event = isReport || slice.callers ? slice : await ask("event", { side, source: slice.source, row: slice.row });
      await timeline.reveal(event);
      mark(event);
      const span = timeline.end - timeline.start;
      if (!stays && (event.start < timeline.start || event.start + event.duration > timeline.end || event.duration < span / 500)) await around(event, 6);
      return describe(event, groups.find(({ source }) => source === event.source).rank, (row) => jump(event.source, row));
    });
    timeline.scrollToEvent(); // only now, since the panel takes room from the lanes
  }

  function jump(source, row) {
    remember();
    return choose({ source, row });
  }

  /** Another view knows a call only by its times. */
  async function chooseAt({ source }, start, duration) {
    const slice = isReport ? timeline.sliceWith(source, start, duration) : await ask("event_at", { side, source, start, duration });
    return slice ? choose(slice) : Promise.all([around({ start, duration }, 6), clear()]);
  }

  function addUp(moments) {
    const [start, end] = [Math.floor(moments[0]), Math.ceil(moments[1])];
    mark(null, [start, end]);
    return load(panel, async () => {
      const rows = timeline.sources ? await ask("totals", { side, sources: timeline.sources, start, end }) : [];
      const title = `${duration(end - start)} of ${count(new Set(timeline.opened.map((group) => group.rank)).size, "open rank")}`;
      const longest = ({ longest: [source, row] }, text) => h("button.link", { onclick: () => jump(source, row) }, text);
      return [h("header", h("h2", title)), table(rows, {
        key: "totals", names: ["name", "on", "calls", "longest_ns", "time_ns", "self_ns"], bar: "self_ns", summary: sums,
        titles: { self_ns: "self time", longest_ns: "longest call" }, cells: { name: (row) => plainName(row.name) }, links: { longest_ns: longest },
      })];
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
    const place = found.count ? `${(found.place + 1).toLocaleString("en")} of ${found.count.toLocaleString("en")}` : "no match";
    fill(tally, place, timeline.opened.length < groups.length && " in the open ranks");
    if (found.count) await choose(found.event);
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

  const [step, at, range] = [whole(params.step, finding?.step), numbers(params.at), numbers(params.range)];
  const ofRank = groups.filter((group) => group.rank === whole(params.rank, finding?.rank));
  const holds = ({ steps }) => (at.length ? steps[0][1] <= at[0] : steps.some(([own]) => own === step));
  const focus = ofRank.findLast(holds) ?? ofRank[0];
  const first = params.open ? groups.filter((group) => numbers(params.open).includes(group.source)) : [focus, ...groups.slice(0, OPENED)];
  await Promise.all([...new Set(first)].filter((group) => group && timeline.canOpen(group)).map((group) => timeline.open(group)));
  whenShown(async () => {
    const [, from, to] = focus?.steps.find(([own]) => own === step) ?? [null, ...timeline.extent];
    const [source, row] = params.event?.split(".") ?? [];
    Object.assign(timeline, { start: whole(params.from, from), end: whole(params.to, to) });
    timeline.end = Math.max(timeline.end, timeline.start + 1);
    highlight();
    timeline.arrange();
    timeline.element.scrollTop = focus?.top ?? 0;
    await timeline.moved();
    if (focus && at.length === 2) await chooseAt(focus, ...at).catch(timeline.listener.failed);
    else await (row && !isReport ? choose({ source, row }, { stays: true }) : range.length === 2 ? addUp(range) : clear());
  });
}
