"""Bar and line charts, as SVG or PDF."""

import dataclasses
import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mql_tf.io.table_formats import escape_control_characters

_STYLE: Any = {
    "text.parse_math": False,  # "$" in user text is literal.
    "svg.fonttype": "none",
    "svg.hashsalt": "mql-tf",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e5e5e5",
}
_COLORS = matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # Dark, then light.


@dataclasses.dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float] | Sequence[str]  # Numbers for lines; shared categories for bars.
    y: Sequence[float]
    interval: tuple[Sequence[float], Sequence[float]] | None = None  # (lower, upper) bounds.
    dashed: bool = False  # Bars are hatched instead.


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]

    def render_image(self, image_format: str = "svg") -> bytes:
        """Renders the chart in `image_format`, which is `svg` or `pdf`."""
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # Browsers substitute fonts.
            figure = Figure((8, 4.4) if len(self.series) > 2 else (4.8, 3.3), layout="constrained")
            axes = figure.subplots()
            title = escape_control_characters(self.title)
            axes.set(title=title, xlabel=self.x_label, ylabel=self.y_label)
            (self._plot_bars if isinstance(self.series[0].x[0], str) else self._plot_lines)(axes)
            if len(self.series) > 2:
                column_count = math.ceil(len(self.series) / 22)
                figure.legend(
                    loc="outside right upper", fontsize=8, frameon=False, ncols=column_count
                )
            elif len(self.series) > 1:
                axes.legend(fontsize=8, frameon=False)
            output, date_key = io.BytesIO(), "Date" if image_format == "svg" else "CreationDate"
            figure.savefig(output, format=image_format, metadata={date_key: None})
        return output.getvalue()

    def _plot_bars(self, axes: Axes) -> None:
        categories, bar_width = self.series[0].x, 0.8 / len(self.series)
        for index, series in enumerate(self.series):
            x_offsets = np.arange(len(categories)) - 0.4 + (index + 0.5) * bar_width
            style = {"color": _COLORS[index % 20], "hatch": "///" if series.dashed else ""}
            axes.bar(x_offsets, series.y, bar_width, label=series.name, hatchcolor="white", **style)
            if series.interval:
                axes.vlines(x_offsets, *series.interval, color="#333333", linewidth=0.7)
        names = [escape_control_characters(str(category)) for category in categories]
        labels = [textwrap.fill(name, 14, max_lines=3) for name in names]
        axes.set_xticks(range(len(labels)), labels, rotation=90 if len(labels) > 7 else 0)

    def _plot_lines(self, axes: Axes) -> None:
        for index, series in enumerate(self.series):
            color, line_style = _COLORS[index % 20], "--" if series.dashed else "-"
            axes.plot(series.x, series.y, line_style, marker=".", color=color, label=series.name)
            if series.interval:
                axes.fill_between(series.x, *series.interval, color=color, alpha=0.15)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
