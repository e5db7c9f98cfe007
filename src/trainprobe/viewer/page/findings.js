// Findings: as a list, and as the line above the picture that shows one.

import { card, empty, facts, h } from "./dom.js";
import { count, number, site } from "./format.js";
import { link } from "./route.js";

const VERDICTS = { match: "The runs match.", inconclusive: "The comparison is inconclusive." };

export const linkTo = (finding, index) => (finding.view ? link(finding.view, { finding: index }) : link("findings"));

/** Advice marks commands as Markdown does. */
export const withCode = (text) => text.split("`").map((part, n) => (n % 2 ? h("code", part) : part));

export function place(finding) {
  const parts = [finding.module, site(finding.file, finding.line)].map((part) => part && h("code", part));
  const when = [finding.step != null && `step ${finding.step}`, finding.rank != null && `rank ${finding.rank}`];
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

export function show({ root, overview: { findings, comparison }, titles }) {
  if (!findings.length) return root.append(empty("Nothing found", `${VERDICTS[comparison?.verdict] ?? ""} The views on the left show what the data holds.`));
  for (const severity of ["error", "warning", "info"]) {
    const own = [...findings.entries()].filter(([, finding]) => finding.severity === severity);
    const items = own.map(([index, finding]) => h("li",
      describe(finding, finding.view && h("a.button", { href: linkTo(finding, index) }, `${titles[finding.view]} ›`)),
      h("details", h("summary", `${finding.source}: ${finding.code}`), evidence(finding))));
    if (own.length) root.append(card(count(own.length, severity === "info" ? "note" : severity), h("ul.findings", items)));
    if (severity === "error" && VERDICTS[comparison?.verdict]) root.prepend(h("p.verdict", VERDICTS[comparison.verdict]));
  }
}
