"""The backward pass of each module, read off the backward calls inside it."""

from __future__ import annotations

from trainprobe.store.run.schema import CallRow, Kind, Phase


def add_module_gradients(calls: list[CallRow]) -> None:
    """Append a backward row for each module call: the gradients of its outputs, and of its inputs.

    Module backward hooks would give the same, but they add nodes to the graph and forbid in-place calls.
    """
    rows: dict[int, CallRow] = {}
    at_boundaries = {tensor for call in calls if call.kind == Kind.MODULE for tensor in (*call.inputs, *call.outputs)}
    for call in calls:
        if call.phase != Phase.BACKWARD or call.forward < 0 or call.kind == Kind.SUM:
            continue
        forward = calls[call.forward]
        index = forward.parent
        if at_boundaries.isdisjoint(forward.inputs) and at_boundaries.isdisjoint(forward.outputs) and index in rows:
            continue  # as most calls are, it is inside its module
        arriving = [
            (forward.outputs[place], gradient)
            for name, gradient in zip(call.input_names, call.inputs, strict=True)
            if name.startswith("grad") and (place := int(name.partition(".")[2] or 0)) < len(forward.outputs)
        ]
        leaving = [
            (forward.inputs[forward.input_names.index(name)], gradient)
            for name, gradient in zip(call.output_names, call.outputs, strict=True)
            if name in forward.input_names
        ]
        while index >= 0:
            module = calls[index]
            if index not in rows:
                place_in_source = module.module, -1, module.micro_step, module.file, module.line
                rows[index] = CallRow(Kind.MODULE, Phase.BACKWARD, module.op, *place_in_source, forward=index)
            row = rows[index]
            for tensor, gradient in arriving:
                if tensor in module.outputs:
                    row.inputs.append(gradient)
                    row.input_names.append(module.output_names[module.outputs.index(tensor)])
            for tensor, gradient in leaving:
                if tensor in module.inputs:
                    row.outputs.append(gradient)
                    row.output_names.append(module.input_names[module.inputs.index(tensor)])
            index = module.parent
    calls.extend(row for row in rows.values() if row.inputs or row.outputs)
