// The checks of `selfcheck`, and what each has found.

import { ask } from "./api.js";
import { card, h } from "./dom.js";
import { describe, withCode } from "./findings.js";
import { count, duration } from "./format.js";
import { table } from "./table.js";

const TONES = { failed: "error", unsure: "warning", warned: "warning", passed: "passed", skipped: "info" }; // the worst first

export async function show({ root, finding: chosen, side, sides }) {
  const { checks, findings, ranks, passes, seconds } = await ask("checks", { side });
  const order = Object.keys(TONES);
  const others = findings.filter((finding) => finding.message !== chosen?.message);
  root.append(...[
    sides && h("div.toolbar", sides),
    others.length > 0 && card(chosen ? "Also" : "Findings", h("ul.findings", others.map((finding) => h("li", describe(finding))))),
    card("Checks", table(checks.toSorted((a, b) => order.indexOf(a.status) - order.indexOf(b.status)), {
      names: ["status", "name", "message", "error", "tolerance"],
      titles: { name: "check", message: "result", tolerance: "rounding explains" },
      cells: { status: (row) => h(`span.chip.${TONES[row.status]}`, row.status), message: (row) => withCode(row.message) },
      classOf: (row) => (chosen?.evidence.checks?.includes(row.name) ? "marked" : ""),
    })),
    h("p.hint", `Checked ${count(ranks.length, "rank")}, in ${count(passes, "more pass", "more passes")} and ${duration(seconds * 1e9)}.`),
  ].filter(Boolean));
}
