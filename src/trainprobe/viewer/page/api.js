// Where answers come from: the server, or the report that the page is part of.

const packed = JSON.parse(document.getElementById("answers")?.textContent ?? "null");
export const isReport = packed !== null;
export const shared = {}; // parameters that go with every question
export class Refusal extends Error {}
let pending = 0;

/** The page counts as busy until the work is done. */
export async function busy(work) {
  document.body.setAttribute("aria-busy", `${++pending > 0}`);
  try {
    return await work();
  } finally {
    document.body.setAttribute("aria-busy", `${--pending > 0}`);
  }
}

function encoded(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value != null).sort(([a], [b]) => (a < b ? -1 : 1)));
}

export const isAvailable = (name, query) => !isReport || `${name}?${encoded(query)}` in packed;

function unpack(name, query) {
  const text = packed[`${name}?${encoded(query)}`] ?? (name === "slices" && packed[`slices?side=${query.side}`]);
  if (!text) throw new Refusal("This report does not include this view; open the runs with `trainprobe view`");
  const data = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([data]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function request(name, query) {
  const response = await fetch(new URL(`../api/${name}?${encoded({ ...shared, ...query })}`, import.meta.url)).catch(() => null);
  if (!response) throw new Refusal("The server has stopped; start `trainprobe view` again");
  if (!response.ok) throw new Refusal(await response.text());
  return response.json();
}

export async function ask(name, query = {}) {
  const answer = await (isReport ? unpack : request)(name, query);
  if (answer?.refused) throw new Refusal(answer.refused);
  return answer;
}
