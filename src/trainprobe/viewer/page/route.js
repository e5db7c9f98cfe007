// The address holds the view and its state: #/graph?step=0&node=12

export function current() {
  const [, view = "", query = ""] = location.hash.match(/^#\/([a-z]*)\??(.*)$/) ?? [];
  return { view, params: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(view, params = {}) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== ""));
  return `#/${view}${`${query}` && `?${query}`}`;
}

/** Shows the view again with these changes, as a step in the history. */
export function go(changes) {
  const { view, params } = current();
  location.hash = link(view, { ...params, ...changes });
}

/** Puts what the view already shows into the address. */
export function note(changes) {
  const { view, params } = current();
  history.replaceState(null, "", location.href.split("#")[0] + link(view, { ...params, ...changes }));
}

/** Leaves the address as a step in the history, for a jump that the view makes by itself. */
export const remember = () => history.pushState(null, "", location.href);

export const whole = (text, otherwise) => (/^-?\d+$/.test(text ?? "") ? Number(text) : otherwise);
export const among = (value, choices) => choices.find((choice) => `${choice}` === `${value}`) ?? choices[0];
