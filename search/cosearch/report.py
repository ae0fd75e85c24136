"""A search's report: one HTML page with no script, which loads nothing."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from gcodec.compiler.picture import inline_svg, partition_svg
from gcodec.runtime.errors import printable
from gcodec.search.cosearch.finalists import Finalist
from gcodec.search.cosearch.goal import FAILED, outline, rate_of
from gcodec.search.cosearch.outcome import Outcome, Row
from gcodec.search.space import fingerprint

REPORT = "report.html"
_INCHES = (7.5, 4.2)


def report_page(outcome: Outcome) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(Path(__file__).with_name(REPORT).read_text())
    links = [
        {"rate": rate_of(conditions), "rows": outcome.rows(link), "chart": _front_chart(outcome, link)}
        for link, conditions in enumerate(outcome.goal.links)
    ]
    page = template.render(
        outcome=outcome,
        name=printable(outcome.name),
        request=outcome.request,
        task=outcome.problem.task,
        scored=sum(trial.accuracy is not None for trial in outcome.trials),
        headers=Row._fields,
        links=links,
        models=[_model(outcome, finalist) for finalist in outcome.ordered()],
        progress=_progress_chart(outcome),
    )
    return page.encode(errors="backslashreplace").decode()


def _model(outcome: Outcome, finalist: Finalist) -> dict[str, Any]:
    """One drawing for each of its distinct mappings."""
    rates: dict[str, list[str]] = {}
    drawings = {}
    for conditions, placement in zip(outcome.goal.links, finalist.candidate.placements, strict=True):
        key = fingerprint(placement.architecture)
        rates.setdefault(key, []).append(rate_of(conditions))
        drawings[key] = placement.architecture
    return {
        "finalist": finalist,
        "outline": outline(finalist.candidate.architecture),
        "mappings": [(", ".join(rates[key]), partition_svg(drawn)) for key, drawn in drawings.items()],
    }


def _front_chart(outcome: Outcome, link: int) -> str:
    def draw(figure: Figure) -> None:
        axes, goal = figure.subplots(), outcome.goal
        finalists = [finalist.candidate for finalist in outcome.finalists]
        groups = [
            ([x for x in outcome.trials if x.accuracy is not None], "candidates, on the supernet", ".", "#b5bcc4"),
            (finalists, "finalists, trained from scratch", "x", "#c2571a"),
            (goal.front(finalists, link), "the zoo", "o", "#1f66a8"),
        ]
        for candidates, label, style, colour in groups:
            points = [(x.placements[link].seconds * 1e3, 100 * (x.accuracy or 0.0)) for x in candidates]
            axes.semilogx(*np.transpose(points), style + "-" * (style == "o"), label=label, color=colour)
        if goal.max_seconds:
            axes.axvline(goal.max_seconds * 1e3, color="grey", linestyle="--", label="the latency limit")
        axes.set(xlabel="latency, ms", ylabel="validation accuracy, %")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
        axes.legend(loc="lower right")

    return inline_svg(_INCHES, draw)


def _progress_chart(outcome: Outcome) -> str:
    def draw(figure: Figure) -> None:
        axes, scores = figure.subplots(), np.array([outcome.goal.score(trial) for trial in outcome.trials])
        scores[scores <= FAILED] = np.nan
        numbers = np.arange(1, len(scores) + 1)
        axes.plot(numbers, scores, ".", color="#b5bcc4", label="a trial that met the constraints")
        axes.step(numbers, np.fmax.accumulate(scores), where="post", color="#1f66a8", label="the best so far")
        if len(scores) > outcome.request.trials:
            axes.axvline(outcome.request.trials + 0.5, color="grey", linestyle="--", label="scale-down begins")
        axes.set(xlabel="trial", ylabel="score")
        axes.legend(loc="lower right")

    return inline_svg(_INCHES, draw)
