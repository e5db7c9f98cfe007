// How two configurations differ, or what one holds.

import { ask } from "./api.js";
import { card, h, tabs } from "./dom.js";
import { withCode } from "./findings.js";
import { count, shortPath } from "./format.js";
import { go } from "./route.js";
import { table } from "./table.js";

const TITLES = { hyperparameters: "Settings", env: "Environment", pip: "Packages", dataset: "Batches", weights: "Weights", random: "Random numbers" };
const LEVELS = { error: "origin", warning: "inherited", pass: "plain" };

function differences(item, rows, finding) {
  const listed = rows.map((row) => ({ ...row, benchmark: row.values?.[0], target: row.values?.[1], what: row.values ? row.name : row.message, ranks: row.ranks || "all" }));
  const cells = {
    level: (row) => h(`span.chip.${LEVELS[row.level]}`, row.level === "pass" ? "harmless" : row.level),
    what: (row) => [row.values ? h("code", row.what) : row.what, row.site && h("small", shortPath(row.site))],
    why: (row) => withCode(row.why),
  };
  const isShown = (row) => finding?.message === row.message;
  const names = ["level", "what", "benchmark", "target", "why", "ranks"];
  return h("div.differences", table(listed, { key: item, names, cells, classOf: (row) => (isShown(row) ? "marked" : "") }));
}

export async function show({ root, params, finding, whenShown }) {
  const found = await ask("configuration");
  const items = Object.keys(TITLES).filter((item) => item in (found.values ?? found.differences));
  if (found.values) {
    root.append(h("p.hint", "This is one configuration. Name two to see how they differ."));
    return root.append(...items.map((item) => card(TITLES[item], table(found.values[item], { key: item, page: 15 }))));
  }
  const showsAll = params.show === "all";
  root.append(h("div.toolbar", tabs("Show", [[false, "What matters"], [true, "Every difference"]], showsAll, (wanted) => go({ show: wanted ? "all" : null }))));
  const kept = (item) => found.differences[item]?.filter((row) => showsAll || row.level !== "pass") ?? [];
  const quiet = items.filter((item) => !kept(item).length).map((item) => {
    const rows = found.differences[item];
    return { item: TITLES[item], result: !rows ? "not collected" : rows.length ? `${count(rows.length, "row")}, all harmless` : "the same" };
  });
  root.append(...items.filter((item) => kept(item).length).map((item) => card(TITLES[item], differences(item, kept(item), finding))));
  if (quiet.length) root.append(card(quiet.length === items.length ? "No important differences" : "Other differences", table(quiet)));
  whenShown(() => root.querySelector("tr.marked")?.scrollIntoView({ block: "nearest" }));
}
