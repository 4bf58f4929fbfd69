"""Results as one self-contained page, without scripts. Every list is cut short, so it stays small."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from . import summary, syntax, verdict
from .summary import Data

SIZE = 100  # The chart's width and height, in its own units. The page stretches it.


def page(results: Mapping[str, Data]) -> str:
    """One result, or reports to compare, each under the names of its tokenizer and data."""
    return _render(whole_page=True, results=results)


def fragment(results: Mapping[str, Data]) -> str:
    """For a notebook's output cell. All its styles are scoped to it."""
    return _render(whole_page=False, results=results)


def _render(**values: object) -> str:
    return _environment().get_template("report.html.jinja").render(**values).lstrip()


def _chart(report: Data) -> dict[str, Any] | None:
    """Rows made whole against characters added. The first few matter most, so that axis is logarithmic."""
    curve = report["repair_curve"]
    if not curve:
        return None
    most, rows = curve[-1][0], report["num_rows_with_loss"]

    def x(added: float) -> float:
        return round(SIZE * math.log1p(added) / math.log1p(most), 2)

    steps = "".join(f"H{x(added)}V{SIZE - SIZE * whole / rows:.2f}" for added, whole in curve)
    ticks = [0, *(10**power for power in range(6) if x(10**power) < 85), most]
    return {
        "path": f"M0 {SIZE}{steps}",
        "ticks": [(x(tick), tick) for tick in ticks],
        "half": next((added for added, whole in curve if 2 * whole >= rows), None),
    }


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(summary=summary, verdict=verdict, phrased=syntax.phrased, chart=_chart)
    environment.filters.update(number="{:,}".format, shown=lambda text: summary.visible(text[:60]))
    return environment
