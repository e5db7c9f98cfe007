// A graph's tree, which of its nodes are in view, and what each one's colour says.

export const Flag = { IN_BENCH: 1, IN_TARGET: 2, ORIGIN: 4, INHERITS: 8, NAN: 16, INF: 32, NAN_ORIGIN: 64, PASSED: 128, DOUBTFUL: 256, WRONG: 512, UNEXPLAINED: 1024, LONE: 2048 };
const TELLING = Flag.ORIGIN | Flag.NAN | Flag.NAN_ORIGIN | Flag.DOUBTFUL | Flag.WRONG | Flag.UNEXPLAINED | Flag.LONE;
export const ORIGINS = { error: Flag.ORIGIN, nan: Flag.NAN_ORIGIN, precheck: Flag.WRONG | Flag.DOUBTFUL };
const WINDOW = 150; // of one module's rows, to each side of the one in focus
const worse = (a, b) => (a == null ? b : b == null ? a : a < 0 || b < 0 ? -1 : Math.max(a, b));

/** Nodes are numbered so that those inside one follow it directly. */
export class Graph {
  constructor(columns) {
    Object.assign(this, columns);
    const { parent, flags, error, largest } = this;
    this.size = parent.length;
    this.end = Int32Array.from(parent, (_, node) => node + 1);
    this.held = Int32Array.from(flags, (own) => own | (this.is_paired && (own & 3) !== 3 ? Flag.LONE : 0));
    const isMeasured = error.map((value) => value != null);
    for (let node = this.size - 1; node >= 0; node--) {
      const above = parent[node];
      if (above < 0) continue;
      this.end[above] = Math.max(this.end[above], this.end[node]);
      this.held[above] |= this.held[node];
      if (!isMeasured[above]) error[above] = worse(error[above], error[node]);
      if (this.calls[1][above] < 0) largest[above] = worse(largest[above], largest[node]);
    }
    this.opened = new Set();
    this.unfolded = new Set();
    this.centres = new Map();
  }

  text = (column, node) => this.strings[this[column][node]];
  isLeaf = (node) => this.end[node] === node + 1;
  where = (test) => this.parent.flatMap((_, node) => (test(node) ? [node] : []));

  children(parent) {
    const found = [];
    for (let node = parent + 1; node < (this.end[parent] ?? this.size); node = this.end[node]) found.push(node);
    return found;
  }

  reveal(node) {
    for (let inner = node; inner >= 0; inner = this.parent[inner]) {
      if (inner !== node) this.opened.add(inner);
      this.unfolded.add(inner);
      this.centres.set(this.parent[inner], inner);
    }
  }

  /** Runs of siblings that differ only in their numbers become one entry. */
  folded(nodes) {
    const runs = [];
    let last = null;
    for (const node of nodes) {
      const isFree = !this.isLeaf(node) && !this.opened.has(node) && !this.unfolded.has(node) && /\d/.test(this.text("label", node));
      const likeness = isFree && [this.op[node], this.text("label", node).replace(/\d+/g, ""), this.end[node] - node, this.held[node] & TELLING].join();
      if (likeness && likeness === last) runs.at(-1).push(node);
      else runs.push([node]);
      last = likeness;
    }
    return runs;
  }

  /** What is in view, from the top. An open row is followed by its own, then by a row that closes it. */
  rows(parent = -1, depth = 0, found = []) {
    const runs = this.folded(this.children(parent));
    const centre = Math.max(0, runs.findLastIndex(([node]) => node <= this.centres.get(parent)));
    const first = Math.max(0, Math.min(centre - WINDOW, runs.length - 2 * WINDOW));
    const more = (left, edge) => left.length && found.push({ type: "more", depth, node: left.at(edge)[0], members: left.flat() });
    more(runs.slice(0, first), -1);
    for (const members of runs.slice(first, first + 2 * WINDOW)) {
      const [node] = members;
      const type = members.length > 1 ? "fold" : this.isLeaf(node) ? "leaf" : this.opened.has(node) ? "open" : "closed";
      const row = { type, depth, node, members };
      found.push(row);
      if (type === "open") this.rows(node, depth + 1, found).push({ type: "end", row });
    }
    more(runs.slice(first + 2 * WINDOW), 0);
    return found;
  }

  errorOf = (members) => members.reduce((most, node) => worse(most, this.error[node]), null);

  /** A class for the colour, and a word for those who cannot tell colours apart. */
  tone(members, mode) {
    const held = members.reduce((all, node) => all | this.held[node], 0);
    const isOwn = (flags) => members.length === 1 && this.flags[members[0]] & flags;
    if (mode === "precheck" && !(held & Flag.WRONG)) return held & Flag.DOUBTFUL ? ["inherited", "doubtful"] : held & Flag.PASSED ? ["passed", "passed"] : ["plain"];
    if (held & ORIGINS[mode]) return isOwn(ORIGINS[mode]) ? ["origin", mode === "precheck" ? "wrong" : "origin"] : ["holds", mode === "precheck" ? "wrong inside" : "origin inside"];
    if (mode === "nan") return held & Flag.NAN ? ["inherited", "NaN"] : held & Flag.INF ? ["rounding", "Inf"] : ["plain"];
    if (this.is_paired && (this.flags[members[0]] & 3) !== 3) return ["lone", "only here"];
    if (held & Flag.UNEXPLAINED && (isOwn(Flag.UNEXPLAINED) || !(held & Flag.INHERITS))) return ["unexplained", "not explained"];
    const tone = !this.errorOf(members) ? "plain" : held & Flag.INHERITS ? "inherited" : "rounding";
    return [tone, held & Flag.LONE ? "unpaired inside" : ""];
  }

  /** A node by its names, which stay the same from step to step. Its number may not. */
  keyOf(node) {
    const names = (own) => ["module", "op", "label"].map((column) => this.text(column, own)).join("|");
    return node in this.parent ? `${names(node)}|${this.where((own) => own < node && this.op[own] === this.op[node] && names(own) === names(node)).length}` : null;
  }

  /** The same call, or else another of its kind in its module, or else that module. */
  find(key = "") {
    const [module, op, label, turn] = key.split("|");
    const inside = this.where((node) => this.text("module", node) === module);
    const alike = inside.filter((node) => this.text("op", node) === op && this.text("label", node) === label);
    return key ? (alike[turn] ?? alike[0] ?? inside[0]) : undefined;
  }

  /** A bare number says little, so it keeps the name of its list. */
  nameOf(node) {
    return /^\d+$/.test(this.text("label", node)) ? this.text("module", node).split(".").slice(-2).join(".") : this.text("label", node);
  }

  labelOf({ type, members }) {
    if (type === "more") return `${members.length.toLocaleString("en")} more`;
    const [first, last] = [members[0], members.at(-1)].map((node) => this.nameOf(node));
    return type === "fold" ? `${first}–${last.match(/\d+/g).at(-1)}` : first;
  }
}
