// Where a step's time goes: by operator, shape, module and kernel, and against another profile.

import { ask } from "./api.js";
import { card, empty, h, legend, select, tabs } from "./dom.js";
import { percent } from "./format.js";
import { among, go } from "./route.js";
import { milliseconds, partsOf } from "./step.js";
import { stack, table } from "./table.js";

const TITLES = { operators: "Operators", shapes: "Shapes", modules: "Modules", kernels: "Kernels", families: "Families", phases: "Phases", cores: "AI Core" };
const CHANGES = { changed_operators: "Operators", changed_modules: "Modules", changed_calls: "Both", changed_families: "Families", changed_parts: "Parts of the step" };
const COLUMNS = { against_ms: "benchmark", against_calls: "benchmark's calls", host_ms: "on the host", self_ms: "outside its submodules", mean_us: "per call" };

function breakdown(step, device) {
  const parts = partsOf(step).filter(([, time]) => time > step.duration_ms / 2000);
  const names = parts.map(([name, time, colour]) => [`${name} ${milliseconds(time)} (${percent(time / step.duration_ms)})`, colour]);
  return card(`A step takes ${milliseconds(step.duration_ms)} on ${device}`, stack(parts, step.duration_ms, milliseconds), legend(names));
}

export async function show({ root, params, finding, side, sides }) {
  const { device, step, ranks, tables } = await ask("operators", { side });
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
  root.append(
    h("div.toolbar", sides, kinds, grouping, name === "shapes" && select("Rank", ranks, rank, (rank) => go({ rank }))),
    breakdown(step, device),
    rows.length
      ? card(isChange ? "What changed from the benchmark" : TITLES[name], table(rows, { key: name, titles, bar: isChange ? "change_ms" : "time_ms" }))
      : empty("This profile holds no shapes.", "Set record_shapes=True in the framework's profiler, or collect them with:", "trainprobe profile -o RUN -- COMMAND"));
}
