// The graph view inside TensorBoard, which calls render().

import { ask, shared } from "./api.js";
import { empty, fill, h, select } from "./dom.js";
import { banner } from "./findings.js";
import { show } from "./graph.js";
import { among, current, link, whole } from "./route.js";
import { present, setTheme } from "./shell.js";

async function build(context) {
  const [{ params }, runs] = [current(), await ask("runs")];
  if (!runs.length) return context.root.append(empty("There is no recorded run under --logdir.", "Record one with:", "trainprobe record -o LOGDIR/RUN -- COMMAND"));
  // Of just two runs, the first is taken for the benchmark.
  shared.target = among(params.target ?? runs[Number(runs.length === 2)], runs);
  shared.bench = params.target ? runs.find((run) => run === params.bench) : runs.length === 2 ? runs[0] : null;
  const choose = (changes) => (location.hash = link("graph", { ...shared, ...changes }));
  const pickers = [
    select("Benchmark", [["", "none"], ...runs.filter((run) => run !== shared.target)], shared.bench ?? "", (bench) => choose({ bench })),
    select("Target", runs, shared.target, (target) => choose({ target, bench: target === shared.bench ? shared.target : shared.bench })),
  ];
  const overview = await ask("overview");
  const worst = overview.findings.findIndex((finding) => finding.view === "graph" && finding.severity !== "info");
  const index = whole(params.finding, params.step ? -1 : worst);
  const finding = overview.findings[index];
  fill(context.root, finding && banner([finding], 0)).classList.add("graph-view");
  await show({ ...context, overview, params, finding, pickers });
}

export async function render() {
  const main = h("main");
  await new Promise((onload) => document.head.append(h("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url), onload })));
  const host = parent.document.body;
  const follow = () => setTheme(host.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(follow).observe(host, { attributeFilter: ["class"] });
  follow();
  document.body.append(main);
  addEventListener("hashchange", () => present(main, build));
  await present(main, build);
}
