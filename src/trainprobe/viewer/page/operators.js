// Where a step's time goes: by operator, shape, module and kernel, and against another profile.

import { ask, isAvailable } from "./api.js";
import { card, empty, h, legend, select, tabs } from "./dom.js";
import { percent } from "./format.js";
import { among, go, link } from "./route.js";
import { milliseconds, partsOf } from "./step.js";
import { stack, table } from "./table.js";

const TITLES = { operators: "Operators", shapes: "Shapes", modules: "Modules", kernels: "Kernels", families: "Families", phases: "Phases", cores: "AI Core" };
const CHANGES = { changed_operators: "Operators", changed_modules: "Modules", changed_calls: "Both", changed_families: "Families", changed_parts: "Parts of the step" };
const COLUMNS = { against_ms: "benchmark", against_calls: "benchmark's calls", host_ms: "on the host", self_ms: "outside its submodules", mean_us: "per call", longest_ns: "longest call" };

function breakdown(step, device) {
  const parts = partsOf(step).filter(([, time]) => time > step.duration_ms / 2000);
  const names = parts.map(([name, time, colour]) => [`${name} ${milliseconds(time)} (${percent(time / step.duration_ms)})`, colour]);
  return card(`A step takes ${milliseconds(step.duration_ms)} on ${device}`, stack(parts, step.duration_ms, milliseconds), legend(names));
}

/** The longest call stands beside the other times, before the FLOPs. */
function columnsOf(rows) {
  const names = Object.keys(rows[0] ?? {}).filter((name) => !name.startsWith("longest"));
  return names.toSpliced(names.findLastIndex((name) => /^(time_ms|against_ms|mean_us)$/.test(name)) + 1, 0, "longest_ns");
}

export async function show({ root, params, finding, side, sides }) {
  const [{ device, step, ranks: allRanks, tables }, { groups }] = await Promise.all([ask("operators", { side }), ask("timeline", { side })]);
  const ranks = allRanks.filter((rank) => isAvailable("shapes", { side, rank }));
  const drawn = groups.filter(({ source }) => isAvailable("tracks", { side, source })).map(({ rank }) => rank);
  const filled = (titles) => Object.entries(titles).filter(([name]) => name === "shapes" || tables[name]?.length);
  const [plain, changes] = [filled(TITLES), filled(CHANGES)];
  const usual = (finding || !params.side) && changes.length ? changes[0][0] : null;
  const name = among(params.by ?? usual, [...plain, ...changes].map(([name]) => name));
  const rank = among(params.rank, ranks);
  const rows = name === "shapes" ? await ask("shapes", { side, rank }) : tables[name];
  const isChange = name in CHANGES;
  const kinds = changes.length > 0 && tabs("Table", [[false, "Totals"], [true, "Difference"]], isChange, (wanted) => go({ by: (wanted ? changes : plain)[0][0] }));
  const grouping = tabs("Group by", isChange ? changes : plain, name, (by) => go({ by }));
  const titles = { ...COLUMNS, time_ms: isChange ? "target" : "time per step" };
  const toTimeline = (params, text) => h("a", { href: link("timeline", { side, ...params }), title: "Show in the timeline" }, text);
  const links = { longest_ns: ({ longest: [rank, ...at] }, text) => drawn.includes(rank) && toTimeline({ rank, at: at.join("_") }, text) };
  const cells = name === "modules" ? { module: ({ module }) => toTimeline({ search: module }, module) } : {};
  root.append(
    h("div.toolbar", sides, kinds, grouping, name === "shapes" && select("Rank", ranks, rank, (rank) => go({ rank }))),
    breakdown(step, device),
    rows.length
      ? card(isChange ? "What changed from the benchmark" : TITLES[name], table(rows, { key: name, names: columnsOf(rows), titles, links, cells, bar: isChange ? "change_ms" : "time_ms" }))
      : empty("This profile holds no shapes.", "Set record_shapes=True in the framework's profiler, or collect them with:", "trainprobe profile -o RUN -- COMMAND"));
}
