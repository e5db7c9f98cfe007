// The page: the list of views, and which of them the address asks for.

import { ask, isReport } from "./api.js";
import { show as checks } from "./checks.js";
import { show as cluster } from "./cluster.js";
import { show as configuration } from "./configuration.js";
import { empty, facts, fill, h, tabs } from "./dom.js";
import { show as experts } from "./experts.js";
import { show as failure } from "./failure.js";
import { banner, linkTo, show as findings, verdict } from "./findings.js";
import { show as graph } from "./graph.js";
import { show as health } from "./health.js";
import { show as memory } from "./memory.js";
import { show as operators } from "./operators.js";
import { among, current, go, link, whole } from "./route.js";
import { MARKING, show as service } from "./service.js";
import { follow, onKeys, present, refill, setTheme } from "./shell.js";
import { show as timeline } from "./timeline.js";
import { show as tokens } from "./tokens.js";

const PROFILE = ["There is no profile here.", "trainprobe profile -o RUN -- COMMAND"];
const MONITOR = "trainprobe monitor -o RUN -- COMMAND";
// Each view's title, its function, and what it says when it has no data. The first ten have a key, and are always listed.
const VIEWS = {
  findings: ["Findings", findings],
  graph: ["Graph", graph, "There is no recorded step here.", "trainprobe record -o RUN -- COMMAND"],
  timeline: ["Timeline", timeline, ...PROFILE],
  operators: ["Operators", operators, ...PROFILE],
  cluster: ["Cluster", cluster, "There is no profile and no monitored job here.", PROFILE[1], MONITOR],
  service: ["Service", service, ...MARKING],
  memory: ["Memory", memory, "Memory was not tracked here.", "trainprobe memory -o RUN -- COMMAND"],
  health: ["Health", health, "There is no monitored job here.", MONITOR],
  configuration: ["Configuration", configuration, "There is no configuration here.", "trainprobe config_check -d train.sh -o gpu.zip"],
  failure: ["Failure", failure, "There are no logs of a job here.", "trainprobe launch --log-dir LOGS -- COMMAND", "trainprobe view LOGS"],
  tokens: ["Tokens", tokens, "No recorded job both generates and trains here.", "trainprobe record -o RUN -- COMMAND", "trainprobe view ENGINE TRAINER --by-token"],
  checks: ["Checks", checks, "There is no self-check here.", "trainprobe selfcheck -o RUN -- COMMAND"],
  experts: ["Experts", experts, "There is no profile of a model with experts here.", PROFILE[1]],
};
const KEYS = [
  ["0 to 9", "Open a view"], ["n, p", "Next and previous finding"], ["/", "Search or filter"], ["t", "Light or dark"],
  ["Graph: ↑ ↓", "Choose a node"], ["Graph: → ←", "Open or close it"], ["Graph: o", "Jump to the next origin"],
  ["Timeline: w s", "Zoom in and out (or use Ctrl and the mouse wheel)"], ["Timeline: a d", "Pan (or drag)"],
  ["Timeline: f", "Fit the chosen event, or everything"], ["Timeline: r", "Sum the events in view (or drag with Shift)"],
  ["Health: ↑ ↓", "Choose a layer"], ["Charts", "Drag to zoom, and double-click to undo it"],
];
const titles = Object.fromEntries(Object.entries(VIEWS).map(([name, [title]]) => [name, title]));
const [nav, main] = [h("nav", { "aria-label": "Views" }), h("main")];
const help = h("dialog", { onclick: () => help.close() }, h("h2", "Keys"), facts(KEYS));
const darkness = matchMedia("(prefers-color-scheme: dark)");
let [overview, lastView] = [];

function stored(theme) {
  try {
    return theme ? localStorage.setItem("trainprobe-theme", theme) : localStorage.getItem("trainprobe-theme");
  } catch {
    return null; // a file's page may have no storage
  }
}

const followSystem = () => setTheme(stored() ?? (darkness.matches ? "dark" : "light"));

function switchTheme() {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  stored(document.documentElement.dataset.theme);
}

function drawNavigation(view) {
  const roles = overview.runs.length === 2 && Object.values(overview.views).includes(2) ? ["benchmark", "target"] : [];
  const links = Object.entries(titles).filter(([name], place) => place < 10 || overview.views[name]).map(([name, title]) => {
    const own = overview.findings.filter((finding) => finding.severity !== "info" && [finding.view, "findings"].includes(name));
    return h(`a.${overview.views[name] === 0 ? "vacant" : ""}`, { href: link(name), "aria-current": name === view && "page" },
      title, own.length > 0 && h(`span.count.${own[0].severity}`, `${own.length}`));
  });
  const hadFocus = nav.querySelector(".links")?.contains(document.activeElement);
  refill(nav,
    h("div.brand", "trainprobe", isReport && h("small", "report")),
    h("div.runs", overview.runs.map(({ name, path }, n) => h("div", { title: path }, h("small", roles[n]), h("strong", name)))),
    h("div.links", links),
    h("footer", h("button", { onclick: switchTheme }, "Theme"), h("button", { onclick: () => help.showModal() }, "Keys")));
  if (hadFocus && view !== lastView) nav.querySelector("[aria-current]")?.focus();
}

function opening() {
  const [worst] = overview.findings;
  if (worst && worst.severity !== "info") return linkTo(worst, 0);
  const preferred = overview.comparison?.view ?? (overview.is_running && "cluster");
  return link([preferred, ...Object.keys(overview.views)].find((name) => overview.views[name]) ?? "findings");
}

async function renew() {
  const { findings } = await ask("findings");
  if (JSON.stringify(findings) !== JSON.stringify(overview.findings)) {
    overview.findings = findings;
    drawNavigation(lastView);
  }
  return findings;
}

async function build(context) {
  // A running job has more to show each time.
  const isStale = overview?.is_running && current().view !== lastView && ["findings", "health"].includes(current().view) && !current().params.finding;
  if (!overview || isStale) overview = await ask("overview");
  if (!Object.hasOwn(VIEWS, current().view)) history.replaceState(null, "", location.href.split("#")[0] + opening());
  const { view, params } = current();
  const [title, show, lack, ...commands] = VIEWS[view];
  const index = whole(params.finding);
  const finding = overview.findings[index];
  const side = overview.views[view] === 2 ? among(params.side, ["target", "bench"]) : "target";
  const sides = overview.views[view] === 2 && tabs("Run", [["bench", "Benchmark"], ["target", "Target"]], side, (side) => go({ side, source: null, event: null }));
  document.title = `${title} · ${overview.runs.at(-1).name} · trainprobe`;
  drawNavigation(view);
  lastView = view;
  const [holder, other] = overview.holders[view] ?? [];
  const isFirstOnly = holder && !other && view !== "graph" && holder !== overview.runs.at(-1).name;
  fill(context.root, h("h1.unseen", title),
    finding ? banner(overview.findings, index) : overview.comparison?.view === view && verdict(overview.comparison),
    isFirstOnly && h("p.hint", `This is ${holder}.`));
  context.root.classList.add(`${view}-view`);
  if (overview.views[view] === 0) context.root.append(empty(lack, "Collect it with:", ...commands));
  else await show({ ...context, overview, params, finding, side, sides, titles, renew, follow });
}

function stepFinding(by) {
  const index = whole(current().params.finding, -1) + by;
  if (overview?.findings[index]) location.hash = link(overview.findings[index].view ?? "findings", { finding: index });
}

onKeys({
  ...Object.fromEntries(Object.keys(VIEWS).slice(0, 10).map((name, digit) => [digit, () => (location.hash = link(name))])),
  n: () => stepFinding(1),
  p: () => stepFinding(-1),
  t: switchTheme,
  "?": () => help.showModal(),
  "/": () => main.querySelector("input[type=search]")?.focus(),
});
followSystem();
darkness.addEventListener("change", followSystem);
addEventListener("hashchange", () => present(main, build));
document.body.append(nav, main, help);
present(main, build);
