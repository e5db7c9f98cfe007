// The parts of a step, as the operators and the cluster both show them.

import { duration } from "./format.js";

export const milliseconds = (time) => duration(time * 1e6);

export function partsOf(step) {
  return [
    ["compute", step.compute_ms, "series-0"],
    ["exposed communication", step.exposed_ms, "series-1"],
    ["copies", step.copies_ms, "series-2"],
    ["waiting for data", step.idle_data_ms, "series-3"],
    ["idle", step.idle_ms - step.idle_data_ms, "faint"],
  ];
}
