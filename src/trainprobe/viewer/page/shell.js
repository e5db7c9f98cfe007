// What every view is shown in: errors, keys and the theme.

import { Refusal, busy } from "./api.js";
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

/** The view is built aside, so that the one before it stays until it is ready. The focus stays on its control. */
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
    const nameOf = (control) => control.ariaLabel ?? control.textContent;
    const focused = main.contains(document.activeElement) && nameOf(document.activeElement);
    hideTip();
    fill(main, root);
    [...root.querySelectorAll("select, button, a")].find((control) => nameOf(control) === focused)?.focus();
    for (const task of tasks) await task();
    repaintAll();
  });
}

export function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  repaintAll();
}
