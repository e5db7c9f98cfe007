"""Holistic Trace Analysis's answers for a folder of traces, as JSON. Runs in the peer's own environment."""

import json
import logging
import sys


def answers(folder: str) -> dict:
    from hta.trace_analysis import TraceAnalysis

    analysis = TraceAnalysis(trace_dir=folder)
    ranks = sorted(analysis.t.traces)
    temporal = analysis.get_temporal_breakdown(visualize=False).set_index("rank")
    overlap = analysis.get_comm_comp_overlap(visualize=False).set_index("rank")
    kernels = analysis.get_gpu_kernel_breakdown(visualize=False, duration_ratio=1, num_kernels=100_000)[1]
    if "--idle" in sys.argv:
        analysis.get_idle_time_breakdown(ranks=ranks, visualize=False)
        analysis.get_cuda_kernel_launch_stats(ranks=ranks, visualize=False)
    return {
        str(rank): {
            "steps": [int(step) for step in analysis.t.get_iterations(rank)],
            "compute": float(temporal.at[rank, "compute_time(us)"]),
            "other": float(temporal.at[rank, "non_compute_time(us)"]),
            "idle": float(temporal.at[rank, "idle_time(us)"]),
            "overlap": float(overlap.at[rank, "comp_comm_overlap_pctg"]),
            "kernels": {
                name: float(time) for name, time in kernels[kernels["rank"] == rank][["name", "sum (us)"]].to_numpy()
            },
        }
        for rank in ranks
    }


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    print(json.dumps(answers(sys.argv[1])))
