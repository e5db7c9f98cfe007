// Why a job failed: the rank that was first, its log, and where the others stood.

import { ask } from "./api.js";
import { card, empty, facts, h } from "./dom.js";
import { describe, evidence } from "./findings.js";
import { count, shortPath } from "./format.js";

function log({ excerpt, marked, evidence: { log: path } }) {
  const lines = excerpt.map(([number, text]) => h(`div.${number === marked ? "marked" : ""}`, h("span", `${number}`), text));
  return excerpt.length > 0 && [h("h3", { title: path }, shortPath(path)), h("div.log", lines)];
}

function stacks(groups = []) {
  const each = groups.map(({ ranks, at, in: inside, stack }) =>
    h("details", { open: groups.length === 1 }, h("summary", `Rank ${ranks}: ${shortPath(at)}${inside && `, in ${inside}`}`), h("pre", stack.join("\n"))));
  return each.length > 0 && [h("h3", "The stack of each rank"), each];
}

export async function show({ root, finding: chosen }) {
  const { findings, logs, ranks, remark, finished } = await ask("failure");
  const read = `${count(logs, "log")} of ${count(ranks, "rank")}`;
  if (!findings.length) return root.append(empty(finished ? "No failure" : "No known error", `Read ${read}: ${remark}.`));
  const isChosen = (finding) => finding.message === chosen?.message && finding.rank === chosen.rank;
  for (const finding of findings.toSorted((a, b) => isChosen(b) - isChosen(a))) {
    const { said, host, died_of_it: victims, exit_code: code, last_operator: operator } = finding.evidence;
    const title = finding !== findings[0] ? "Also" : finding.rank == null ? "The cause" : `The cause is on rank ${finding.rank}`;
    root.append(card(title,
      !isChosen(finding) && describe(finding),
      facts([["log line", said && h("code", said)], ["host", host], ["exit code", code != null && `${code}`], ["last operator", operator], ["affected", victims && `rank ${victims}`]]),
      evidence(finding, ["said", "host", "died_of_it", "exit_code", "last_operator", "stacks", "log", "log_line"]),
      stacks(finding.evidence.stacks),
      log(finding)));
  }
  root.append(h("p.hint", `Read ${read}.`));
}
