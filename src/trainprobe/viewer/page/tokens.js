// Generation against the training pass: each token's error in each layer.

import { ask } from "./api.js";
import { card, figures, h, largest, select } from "./dom.js";
import { count, error, number } from "./format.js";
import { heatmap, rising } from "./heatmap.js";
import { plot } from "./plot.js";
import { go, whole } from "./route.js";

export async function show({ root, overview, params, finding }) {
  const { layers, gap, sequences } = await ask("tokens");
  const fault = finding ?? overview.findings.find((own) => own.view === "tokens" && own.evidence.token);
  const token = fault?.evidence.token;
  const isBlamed = (own) => own.rank === fault?.rank && own.step === fault.step && own.sequence === token?.sequence;
  const chosen = [whole(params.sequence), sequences.findIndex(isBlamed), 0].find((place) => place in sequences);
  const own = sequences[chosen];
  const nameOf = ({ rank, step, sequence, errors }) => `step ${step}, rank ${rank}, #${sequence}: ${error(largest(errors.flat()))}`;
  const values = layers.map((_, row) => own.errors.map((errors) => errors[row]));
  const kindOf = (x) => `token ${own.index[x]}, ${own.is_decoded[x] ? "decoded" : "of the prompt"}`;
  const map = heatmap({
    label: "Relative error, by layer and token", rows: layers.map((name) => name || "(model)"), columns: own.index.map(String), values, rowHeight: 22, columnWidth: 60,
    scale: rising(sequences.map(({ errors }) => errors.flat()), error), // one for all, so that sequences can be compared
    marked: () => (isBlamed(own) ? { row: layers.includes(fault.evidence.point) ? layers.indexOf(fault.evidence.point) : undefined, column: own.index.indexOf(token.index) } : {}),
    describe: (y, x) => [layers[y], kindOf(x), error(values[y][x])],
  });
  const drawn = [...own.gap.keys()].filter((x) => own.gap[x] != null);
  const gaps = plot({
    label: "Gap in log-probability", series: [{ x: drawn.map((x) => own.index[x]), y: drawn.map((x) => own.gap[x]), colour: "series-0", style: "dots", radius: 3 }],
    describe: ({ y }, n) => [kindOf(drawn[n]), number(y[n])],
  });
  const decoded = own.index[own.is_decoded.indexOf(true)];
  root.append(...[
    gap && figures([["Mean gap in log-probability", number(gap.mean), `over ${count(gap.tokens, "drawn token")}`], ["Largest gap", number(gap.largest)], ["KL divergence", number(gap.kl), "of generation from training"]]),
    card(["Layers by token", select("Sequence", sequences.map((each, place) => [place, nameOf(each)]), chosen, (sequence) => go({ sequence }))],
      decoded != null && h("p.hint", `Decoding starts at token ${decoded}.`), map),
    drawn.length > 0 && card("Generation's log-probability minus training's", gaps),
  ].filter(Boolean));
}
