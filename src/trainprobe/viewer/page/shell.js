// What every view is shown in: errors, keys and the theme.

import { Refusal, busy, isReport } from "./api.js";
import { repaintAll } from "./canvas.js";
import { empty, fill, h, hideTip } from "./dom.js";
import { withCode } from "./findings.js";

let shown = new AbortController();

export function explain(problem) {
  if (!(problem instanceof Refusal)) console.error(problem);
  const [, cause, remedy] = problem.message.match(/^(.*); ([^;]*)$/s) ?? [null, problem.message, ""];
  const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;
  return Object.assign(empty(withCode(cause), withCode(sentence(remedy))), { role: "alert" });
}

/** Fills a part of a view. If it is asked again before it is done, the later content wins. */
export function load(element, make) {
  const turn = (element.turn = Symbol());
  return busy(async () => {
    const content = await make().catch(explain);
    if (element.turn === turn) fill(element, content);
  });
}

export function onKeys(actions, signal) {
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input, select") || document.querySelector("dialog[open]");
    const isPressing = event.key === "Enter" && event.target.matches("a, button, summary");
    if (event.key === "Escape") event.target.blur();
    if (isTyping || isPressing || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  }, { signal });
}

/** The focus stays on the control of the same name. */
export function refill(element, ...content) {
  const nameOf = (control) => control.ariaLabel ?? control.textContent;
  const before = element.contains(document.activeElement) && document.activeElement;
  const namesakes = () => [...element.querySelectorAll("select, button, a, input, summary")].filter((control) => nameOf(control) === nameOf(before));
  const turn = before && namesakes().indexOf(before);
  fill(element, ...content);
  const after = before && namesakes()[turn];
  if (after) after.focus({ preventScroll: true });
  if (after?.type === "search") after.setSelectionRange(before.selectionStart, before.selectionEnd);
}

/** Shows the answer now, and again whenever it changes. It outlasts a server that stops and starts again. */
export async function follow(element, signal, question, draw) {
  let last;
  async function look() {
    const answer = await question().catch((problem) => problem);
    const text = answer instanceof Error ? answer.message : JSON.stringify(answer);
    if (signal.aborted) return;
    if (text !== last) refill(element, answer instanceof Error ? explain(answer) : draw(answer));
    last = text;
    if (!isReport) setTimeout(() => signal.aborted || look(), 1000);
  }
  await look();
}

/** The view is built aside, so that the one before it stays until it is ready. */
export function present(main, build) {
  shown.abort();
  const { signal } = (shown = new AbortController());
  const [root, tasks] = [h("div.view"), []];
  return busy(async () => {
    try {
      await build({ root, signal, keys: (actions) => onKeys(actions, signal), whenShown: (task) => tasks.push(task) });
    } catch (problem) {
      fill(root, explain(problem));
    }
    if (signal.aborted) return;
    hideTip();
    refill(main, root);
    for (const task of tasks) await task();
    repaintAll();
  });
}

export function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  repaintAll();
}
