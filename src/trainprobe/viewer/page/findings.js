// Findings: as a list, and as the line above the picture that shows one.

import { card, empty, facts, fill, h } from "./dom.js";
import { count, number, site } from "./format.js";
import { link } from "./route.js";
import { table } from "./table.js";

const VERDICTS = {
  runs: { match: "The runs match.", diverged: "The runs diverge." },
  ranks: { match: "The ranks agree with each other.", diverged: "The ranks do not agree with each other." },
  tokens: { match: "Generation matches the training pass.", diverged: "Generation differs from the training pass." },
  checks: { match: "All checks that apply hold.", diverged: "A check fails.", inconclusive: "The checks are inconclusive." },
};
const TONES = { match: "passed", diverged: "error", inconclusive: "warning" };

export const verdict = (comparison) => comparison && h(`p.verdict.${TONES[comparison.verdict]}`, { role: "status" }, VERDICTS[comparison.of][comparison.verdict] ?? "The comparison is inconclusive.");

export const linkTo = (finding, index) => (finding.view ? link(finding.view, { finding: index }) : link("findings"));

/** Advice marks commands as Markdown does. */
export const withCode = (text) => text.split("`").map((part, n) => (n % 2 ? h("code", part) : part));

export function place(finding) {
  const parts = [finding.module, site(finding.file, finding.line)].map((part) => part && h("code", part));
  const when = [finding.step != null && `step ${finding.step}`, finding.rank != null && `rank ${finding.rank}`, finding.run && `in ${finding.run}`];
  return h("span.place", [...parts, ...when].filter(Boolean).map((part) => h("span", part)));
}

export function describe(finding, ...tools) {
  return h(`div.finding.${finding.severity}`,
    h("span.severity", finding.severity),
    h("div", h("p.message", withCode(finding.message)), place(finding), finding.advice && h("p.advice", withCode(finding.advice))),
    h("div.tools", tools));
}

export function banner(findings, index) {
  const step = (by, name, sign) => findings[index + by] && h("a.button", { href: linkTo(findings[index + by], index + by), "aria-label": name }, sign);
  const tools = [step(-1, "Previous finding", "‹"), h("a", { href: link("findings") }, `${index + 1} of ${findings.length}`), step(1, "Next finding", "›")];
  return h("aside.banner", { "aria-label": "Finding" }, describe(findings[index], findings.length > 1 && tools));
}

export function evidence(finding, without = []) {
  const pairs = Object.entries(finding.evidence).filter(([name]) => !without.includes(name));
  const text = (value) => {
    if (Array.isArray(value)) return value.map(text).join(typeof value[0] === "object" ? "; " : ", ");
    if (typeof value === "number") return number(value);
    return typeof value === "object" ? Object.entries(value ?? {}).map(([name, own]) => `${name} ${text(own)}`).join(", ") : `${value}`;
  };
  return facts(pairs.map(([name, value]) => [name.replaceAll("_", " "), text(value)]));
}

function list(findings, titles) {
  return ["error", "warning", "info"].map((severity) => {
    const own = [...findings.entries()].filter(([, finding]) => finding.severity === severity);
    const items = own.map(([index, finding]) => h("li",
      describe(finding, finding.view && h("a.button", { href: linkTo(finding, index) }, `${titles[finding.view]} ›`)),
      h("details", h("summary", `${finding.source}: ${finding.code}`), evidence(finding))));
    return own.length > 0 && card(count(own.length, severity === "info" ? "note" : severity), h("ul.findings", items));
  });
}

function sharpness(floors) {
  const rows = Object.entries(floors).map(([module, floor]) => ({ module: module || "(model)", floor })).sort((a, b) => b.floor - a.floor);
  return rows.length > 0 && card("How sharp the comparison is",
    h("p.hint", "The smallest relative error that would have been seen in each module. A smaller fault could be hidden by rounding."),
    table(rows, { key: "floors", bar: "floor", titles: { floor: "smallest error" }, page: 20 }));
}

/** The findings of a running job change, and `renew` gets the newest. */
export async function show({ root, overview, titles, signal, renew, follow }) {
  const { comparison, is_running } = overview;
  const nothing = () => !comparison && (is_running ? empty("Nothing found so far", "The job is still running, or has not begun to train.") : empty("Nothing found", "The views on the left show what the data holds."));
  const draw = (findings) => (findings.length ? list(findings, titles) : nothing());
  const listed = h("div.pile");
  fill(root, ...root.children, verdict(comparison), listed, sharpness(comparison?.floors ?? {}));
  if (is_running) await follow(listed, signal, renew, draw);
  else fill(listed, draw(overview.findings));
}
