// The ranks side by side: from a profile, and from a monitored job as it runs.

import { ask, isReport } from "./api.js";
import { profiled } from "./cluster-profile.js";
import { card, empty, h, largest } from "./dom.js";
import { describe } from "./findings.js";
import { duration } from "./format.js";
import { follow } from "./shell.js";
import { legendOf, stack, table } from "./table.js";

const chip = (text, tone) => text && h(`span.chip.${tone}`, text);

function watched({ ranks, findings, is_over }) {
  if (!ranks.length) return empty("No rank has reported its state yet.", "A job reports it every second if you start it with:", "trainprobe monitor -o RUN -- COMMAND");
  const parts = (row) => [["compute", row.compute_seconds, "series-0"], ["communication", row.communication_seconds, "series-1"], ["waiting for data", row.data_seconds, "series-3"]];
  const longest = largest(ranks.map((row) => parts(row).reduce((sum, [, time]) => sum + time, 0)));
  const blamed = new Map(findings.toReversed().map((finding) => [finding.rank, finding.code]));
  const turn = (row) => (blamed.has(row.rank) ? findings.findIndex((finding) => finding.rank === row.rank) : findings.length);
  const isLive = !is_over && !isReport;
  return card([isLive ? "Now" : "Last reported state", isLive && chip("live", "passed"), legendOf(parts({}))],
    findings.map((finding) => describe(finding)),
    table(ranks.toSorted((a, b) => (ranks.length > 100) * (turn(a) - turn(b))), {
      key: "live",
      names: ["rank", "host", "state", "step", "parts", "step_seconds", "loss", "device_bytes", "host_bytes"],
      titles: { parts: "", step_seconds: "a step", device_bytes: "device memory", host_bytes: "host memory" },
      cells: {
        state: (row) => chip(blamed.get(row.rank), "origin") ?? (row.state === "running" ? row.activity : row.state),
        parts: (row) => stack(parts(row), longest, (seconds) => duration(seconds * 1e9)),
      },
      classOf: (row) => (blamed.has(row.rank) ? "marked" : ""),
    }));
}

export async function show({ root, overview, params, finding, side, sides, signal }) {
  if (sides) root.append(h("div.toolbar", sides));
  if (overview.has_metrics) await follow(root.appendChild(h("div")), signal, () => ask("live", { side }), watched);
  if (overview.has_profile) root.append(...(await profiled({ params, finding, side })));
}
