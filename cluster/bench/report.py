"""Results as a table and as a chart."""

import io
from collections.abc import Sequence

from shardline.cluster.bench.driver import Result


def rows(results: Sequence[Result]) -> list[Sequence[object]]:
    heading = "workload", "clients", "tokens/s", "first token ms p50/p90/p99", "between tokens ms p50/p90/p99"
    return [
        heading,
        *(
            (
                r.workload,
                r.clients,
                f"{r.tokens_per_second:.1f}",
                _joined(r.first_token_ms),
                _joined(r.between_tokens_ms),
            )
            for r in results
        ),
    ]


def chart(results: Sequence[Result]) -> str:
    """One line for each workload, through its numbers of clients."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="tight")
    axes = figure.subplots()
    for name in dict.fromkeys(result.workload for result in results):
        runs = sorted((result for result in results if result.workload == name), key=lambda result: result.clients)
        points = [(run.tokens_per_second, run.request_ms["p50"] / 1000) for run in runs]
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
        for run, point in zip(runs, points, strict=True):
            axes.annotate(str(run.clients), point, xytext=(5, 5), textcoords="offset points")
    axes.set(xlabel="output tokens a second", ylabel="median seconds a request", xlim=(0, None), ylim=(0, None))
    axes.legend(title="workload (points: clients)")
    svg = io.StringIO()
    figure.savefig(svg, format="svg")
    return svg.getvalue()


def _joined(percentiles: dict[str, float]) -> str:
    return " / ".join(f"{value:.0f}" for value in percentiles.values())
