// The timeline's lanes and window, and the pointer's part in moving them.

import { ask, busy, isAvailable, isReport } from "./api.js";
import { surface } from "./canvas.js";
import { clamp, fill, h, hideTip, px, showTip } from "./dom.js";
import { count, duration } from "./format.js";
import { GROUP, LANE, RULER, draw, plainName, sliceAt, sliceOf } from "./timeline-picture.js";

const NARROWEST = 200; // nanoseconds
const USUAL_DEPTH = 24;
const hostFirst = ([, a], [, b]) => a.is_device - b.is_device || a.title.localeCompare(b.title, "en", { numeric: true });

/** `listener` is told when the window has moved, a rank is opened or closed, a slice or a range is chosen, or something has failed. */
export class Timeline {
  slices = { lanes: {}, names: {}, arrows: [] };
  tops = new Map();
  scrolled = 0;

  constructor(groups, side, listener) {
    Object.assign(this, { groups, side, listener });
    this.extent = groups.reduce(([from, to], { steps }) => [Math.min(from, steps[0][1]), Math.max(to, steps.at(-1)[2])], [Infinity, 0]);
    [this.start, this.end] = this.extent;
    this.canvas = surface("Timeline", "100%", (pen, width, height) => draw(pen, width, height, this));
    this.labels = h("div.labels");
    this.element = h("div.lanes", { onscroll: () => this.moved() }, this.labels, h("div.window", this.canvas));
    this.followPointer();
    new ResizeObserver(() => this.element.isConnected && this.isLoaded && this.moved()).observe(this.element);
  }

  get opened() {
    return this.groups.filter((group) => group.isOpen);
  }

  get sources() {
    return this.opened.map((group) => group.source).join();
  }

  canOpen(group) {
    return isAvailable("tracks", { side: this.side, source: group.source });
  }

  async toggle(group) {
    if (group.isOpen) group.isOpen = false;
    else await this.open(group);
    await this.listener.toggled();
  }

  /** Among the slices at hand. */
  sliceWith(source, start, duration) {
    for (const [key, lane] of Object.entries(this.slices.lanes)) {
      const n = key.startsWith(`${source}.`) ? lane.start.findIndex((own, n) => own === start && lane.duration[n] === duration) : -1;
      if (n >= 0) return sliceOf(this.slices, key, n);
    }
  }

  async open(group) {
    if (!group.tracks) {
      const { tracks, extent } = await ask("tracks", { side: this.side, source: group.source });
      group.tracks = tracks.map((track) => ({ ...track, shown: Math.min(track.depth, USUAL_DEPTH) }));
      this.extent = [Math.min(this.extent[0], extent[0]), Math.max(this.extent[1], extent[1])];
    }
    group.isOpen = true;
  }

  arrange() {
    let top = 0;
    this.tops.clear();
    const label = (kind, key, text, isOpen, act) => {
      const onclick = () => busy(async () => {
        await act();
        await this.arrange();
        this.labels.querySelector(`[data-key="${key}"]`).focus({ preventScroll: true });
      }).catch(this.listener.failed);
      return h(`button.${kind}`, { style: px({ top: RULER + top }), title: text, "aria-label": text, "data-key": key, "aria-expanded": isOpen != null && `${isOpen}`, disabled: isOpen == null, onclick }, text);
    };
    const labels = [];
    for (const group of this.groups) {
      const isOnly = this.groups.every((other) => other === group || other.rank !== group.rank);
      const title = `Rank ${group.rank}${isOnly ? "" : `, from step ${group.steps[0][0]}`}`;
      if (this.canOpen(group)) labels.push(label("group", group.source, title, Boolean(group.isOpen), () => this.toggle(group)));
      else labels.push(label("group", group.source, `${title}: left out`));
      group.top = top;
      top += GROUP;
      for (const [number, track] of group.isOpen ? [...group.tracks.entries()].sort(hostFirst) : []) {
        const isWhole = track.shown === track.depth;
        labels.push(label("track", `${group.source}.${number}`, track.title, track.depth > 1 ? isWhole : null, () => (track.shown = isWhole ? 1 : track.depth)));
        if (!isWhole && track.shown > 1) labels.push(h("small", { style: px({ top: RULER + top + LANE }) }, `${track.shown} of ${track.depth} levels`));
        for (let depth = 0; depth < track.shown; depth++) this.tops.set(`${group.source}.${number}.${depth}`, top + depth * LANE);
        top += track.shown * LANE + (track.is_device ? 6 : 14);
      }
    }
    fill(this.labels, labels).style.height = `${RULER + top}px`;
    return this.moved();
  }

  /** What is at hand is drawn at once. One request is under way at a time, and the latest window is the next. */
  moved() {
    this.scrolled = this.element.scrollTop;
    this.canvas.paint();
    this.isStale = true;
    return (this.loading ??= busy(async () => {
      while (this.isStale) {
        this.isStale = false;
        const lanes = [...this.tops].filter(([, top]) => top > this.scrolled - 100 && top < this.scrolled + this.element.clientHeight + 100).map(([key]) => key);
        const window = { start: Math.floor(this.start), end: Math.ceil(this.end), columns: Math.ceil(this.canvas.clientWidth / 2) };
        if (lanes.length && !(isReport && this.isLoaded)) this.slices = await ask("slices", { side: this.side, lanes: lanes.join(), ...window });
        this.isLoaded ||= lanes.length > 0;
        this.canvas.paint();
      }
    }).catch(this.listener.failed).finally(() => (this.loading = null)));
  }

  look(start, end) {
    const [first, last] = this.extent;
    const span = clamp(end - start, NARROWEST, Math.max(last - first, NARROWEST));
    this.start = clamp((start + end - span) / 2, first, last - span);
    this.end = this.start + span;
    this.listener.moved();
    return this.moved();
  }

  zoom(factor, share = 0.5) {
    const span = this.end - this.start;
    const [fixed, next] = [this.start + share * span, Math.max(span * factor, NARROWEST)];
    this.look(fixed - share * next, fixed + (1 - share) * next);
  }

  pan(share) {
    const by = share * (this.end - this.start);
    this.look(this.start + by, this.end + by);
  }

  /** Opens its track. */
  async reveal(event) {
    const [source, number, depth] = event.lane.split(".").map(Number);
    const group = this.groups.find((own) => own.source === source);
    await this.open(group);
    group.tracks[number].shown = Math.max(group.tracks[number].shown, depth + 1);
    this.arrange();
  }

  scrollToEvent() {
    const top = this.tops.get(this.event?.lane);
    if (top < this.scrolled || top > this.scrolled + this.element.clientHeight - RULER - LANE) this.element.scrollTop = top - this.element.clientHeight / 2;
  }

  followPointer() {
    const { canvas } = this;
    const timeAt = (x) => this.start + (x / canvas.clientWidth) * (this.end - this.start);
    const under = (event) => sliceAt(event.offsetX, event.offsetY, canvas.clientWidth, this);
    let drag = null;
    canvas.onpointerdown = (event) => {
      drag = { x: event.offsetX, time: timeAt(event.offsetX), selects: event.shiftKey || event.offsetY < RULER };
      canvas.setPointerCapture(event.pointerId);
      hideTip();
    };
    canvas.onpointermove = (event) => {
      const slice = !drag && under(event);
      if (slice) return showTip(event, slice.count > 1 ? count(slice.count, "event") : plainName(slice.name).slice(0, 200), duration(slice.duration));
      if (!drag || !(drag.hasMoved ||= Math.abs(event.offsetX - drag.x) > 3)) return hideTip();
      if (!drag.selects) return this.pan((drag.time - timeAt(event.offsetX)) / (this.end - this.start));
      this.range = [drag.time, timeAt(event.offsetX)].sort((a, b) => a - b);
      canvas.paint();
    };
    canvas.onpointerup = (event) => {
      if (!drag?.hasMoved) this.listener.chose(under(event));
      else if (drag.selects) this.listener.selected(this.range);
      drag = null;
    };
    canvas.addEventListener("wheel", (event) => {
      const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (!(isSideways || event.ctrlKey || event.metaKey || event.offsetY < RULER)) return;
      event.preventDefault();
      if (isSideways) this.pan(event.deltaX / canvas.clientWidth);
      else this.zoom(Math.exp(clamp(event.deltaY, -50, 50) / 120), event.offsetX / canvas.clientWidth);
    }, { passive: false });
  }
}
