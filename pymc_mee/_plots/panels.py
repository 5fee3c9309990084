"""Panels described as plain arrays, and their drawing on any backend of arviz-plots."""

import html
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from arviz_base import rcParams, xarray_sel_iter
from arviz_base.labels import BaseLabeller, MapLabeller
from arviz_plots import PlotCollection

from pymc_mee._utils.arguments import check_count
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array

GREY, BLACK = "#8c8c8c", "#000000"
DASHED = {"linestyle": "C1"}
MAX_STROKES = 300  # in a panel; beyond it, every observation still has its point
_TEXT_VISUALS = ("title", "xlabel", "ylabel", "legend")
_WIDE, _NARROW, _LEGEND_WIDTH = (6.5, 2.9), (3.2, 2.6), 1.6  # in inches
_DPI = 100
_MOST_CONTOURED, _LEVELS = 128, 16  # pixels along a side, and colours, of an image in contours
_COLOUR_BAR = 1.03, 0, 0.04, 1  # its corner and size, in those of its image
_FLATTEST = 2  # the most that one side of an image exceeds the other; up to it, pixels are square
_CROWDED = 70  # characters along an axis, past which its labels are turned
# Matplotlib would draw a thick stroke past the ends of its interval.
_DEFAULTS = {("matplotlib", "line"): {"solid_capstyle": "butt"}}
_ESCAPES: dict[str, Callable[[str], str]] = {
    "matplotlib": lambda text: text.replace("$", r"\$"),
    "plotly": lambda text: html.escape(text, quote=False).replace("$", "&#36;"),
    "bokeh": lambda text: text.replace("$", "$\u200b").replace("\\", "\\\u200b"),
}


class Mark(NamedTuple):
    """One call of a backend's function, such as ``line``, in the colour of a series."""

    visual: str  # its key in `visuals`
    series: str
    function: str
    arrays: tuple[Any, ...]
    style: Mapping[str, Any] = {}


class Ticks(NamedTuple):
    """Positions on an axis, and their text."""

    positions: Array
    labels: Sequence[str]


@dataclass(frozen=True)
class Panel:
    """What one plot shows."""

    marks: Sequence[Mark]
    xlabel: str
    ylabel: str
    xticks: Ticks | None = None
    yticks: Ticks | None = None
    remark: str = ""  # follows the title


@dataclass(frozen=True)
class Canvas:
    """The arguments that every plot shares, with their meanings in arviz-plots."""

    plot_collection: PlotCollection | None
    backend: str | None
    labeller: Any
    visuals: Mapping[str, Any] | None
    pc_kwargs: Mapping[str, Any]

    def draw(
        self,
        facets: xr.Dataset,
        colours: Mapping[str, str],
        panel: Callable[[str, xr.DataArray], Panel],
        wide: bool = False,
    ) -> PlotCollection:
        """Draw ``panel(name, entry)`` for each entry of each variable of `facets`."""
        check_panels(facets)
        # The collection has a dim "series" of its own.
        renamed = {"series": "series "} if "series" in facets.variables else {}
        given, facets = facets, facets.rename(renamed)
        panels = {
            (key, *sorted(isel.items())): panel(
                str(name), given[name][tuple(isel[dim] for dim in facets[key].dims)]
            )
            for name, key in zip(given, facets, strict=True)
            for _, _, isel in xarray_sel_iter(facets[[key]])
        }
        marks = [mark for x in panels.values() for mark in x.marks]
        shown = {mark.series for mark in marks}
        colours = {series: colour for series, colour in colours.items() if series in shown}
        collection = self._collection(facets, colours, len(panels), wide)
        painter = _Painter(collection, panels, self.labeller or BaseLabeller())

        drawn = dict.fromkeys(mark.visual for mark in marks)
        data = facets.expand_dims(series=list(colours))
        for visual, style in self._styles(drawn):
            collection.map(
                partial(painter.mark, visual, style), visual, data=data, subset_info=True
            )
        for visual, style in self._styles(_TEXT_VISUALS):
            if visual != "legend":
                label = partial(painter.label, visual, style)
                collection.map(label, visual, data=facets, subset_info=True, ignore_aes="all")
            elif len(colours) > 1 and self.plot_collection is None:
                collection.add_legend("series", **{"title": "", "labeller": painter} | style)
                _match_legend(collection, list(colours), marks)
        return collection

    def _styles(self, visuals: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for visual in visuals:
            style = (self.visuals or {}).get(visual, True)
            if style is not False:
                yield visual, {} if style is True else dict(style)

    def _collection(
        self, facets: xr.Dataset, colours: Mapping[str, str], count: int, wide: bool
    ) -> PlotCollection:
        data = facets.expand_dims(series=list(colours))
        given = self.plot_collection
        backend = given.backend if given else self.backend or rcParams["plot.backend"]
        # Without its groups, Plotly's legend looks for them by comparing numbers, and dates fail.
        mapped = ("color", "legendgroup") if backend == "plotly" else ("color",)
        options: dict[str, Any] = {"color": list(colours.values()), **self.pc_kwargs}
        options["aes"] = {key: ["series"] for key in mapped} | options.get("aes", {})
        if given:
            return PlotCollection(data, given.viz, backend=backend, **options)
        columns = 1 + (count > 3) if wide else 3 - (count == 4)
        wrap = check_count("col_wrap", options.pop("col_wrap", None) or columns)
        width, height = _WIDE if wide or count == 1 else _NARROW
        legend = _LEGEND_WIDTH * (len(colours) > 1)
        size = width * min(count, wrap) + legend, height * math.ceil(count / wrap)
        figure = dict(options.pop("figure_kwargs", {}))
        if backend == "matplotlib":
            figure = {"figsize": size, "layout": "constrained"} | figure
        elif "figsize" not in figure:
            figure |= {"figsize": [round(_DPI * side) for side in size], "figsize_units": "dots"}
        cols = ["__variable__", *facets.dims]
        return PlotCollection.wrap(data, cols, wrap, backend, figure, **options)


def _match_legend(collection: PlotCollection, series: Sequence[str], marks: Sequence[Mark]) -> None:
    """Give each series a key like its marks, where arviz-plots draws a solid line for all."""
    if collection.backend == "matplotlib":
        keys = collection.viz["legend"]["series"].item().get_lines()
        for name, key in zip(series, keys, strict=True):
            strokes = [x for x in marks if x.series == name and x.function != "scatter"]
            if not strokes:
                key.set(linestyle="none", marker="o", markersize=4)
            elif any(DASHED.items() <= x.style.items() for x in strokes):
                key.set(linestyle="--")


def exceeds_panels(facets: xr.Dataset) -> bool:
    """Whether there are more entries than ArviZ's limit on panels."""
    return sum(x.size for x in facets.values()) > (rcParams["plot.max_subplots"] or math.inf)


def check_panels(facets: xr.Dataset) -> None:
    """Refuse more panels than ArviZ's limit, or none."""
    count, limit = sum(x.size for x in facets.values()), rcParams["plot.max_subplots"]
    if not count:
        raise ModelError("There is nothing to plot. Check `var_names` and `coords`.")
    if exceeds_panels(facets):
        raise ModelError(
            f"The plot would have {count:,} panels, and the limit is {limit}. Choose some with "
            "`var_names` and `coords`, or raise arviz.rcParams['plot.max_subplots']."
        )


class _Painter:
    """The functions that a collection maps over its panels."""

    def __init__(
        self, collection: PlotCollection, panels: Mapping[Any, Panel], labeller: Any
    ) -> None:
        self._panels, self._labeller, self._name = panels, labeller, collection.backend
        self._backend = import_module(f"arviz_plots.backend.{collection.backend}")
        self._escape = _ESCAPES.get(collection.backend, str)

    def _panel(self, name: str, isel: Mapping[str, int]) -> Panel:
        return self._panels[(name, *sorted(x for x in isel.items() if x[0] != "series"))]

    def mark(
        self,
        visual: str,
        style: dict[str, Any],
        _: Any,
        target: Any,
        *,
        var_name: str,
        sel: Any,
        isel: Any,
        **aes: Any,
    ) -> Any:
        for mark in self._panel(var_name, isel).marks:
            if (mark.visual, mark.series) == (visual, sel["series"]):
                if mark.function == "image":
                    return self._image(target, style, *mark.arrays)
                draw = getattr(self._backend, mark.function)
                defaults = _DEFAULTS.get((self._name, mark.function), {})
                return draw(*mark.arrays, target, **{**defaults, **aes, **mark.style, **style})
        return None

    def _image(self, target: Any, style: Any, x: Array, y: Array, values: Array) -> Any:
        """Draw pixels, or filled contours on the backends of arviz-plots that have only those."""
        if self._name != "matplotlib":
            step = -(-max(values.shape) // _MOST_CONTOURED)
            levels = np.histogram_bin_edges(values[np.isfinite(values)], _LEVELS)
            arrays = x[::step], y[::step], values[::step, ::step].T
            options = {"levels": levels, "cmap": "viridis"} | style
            return self._backend.contourf(*arrays, target, **options)
        across, down = (
            (a[0] - (a[1] - a[0]) / 2, a[-1] + (a[1] - a[0]) / 2) for a in (1.0 * x, 1.0 * y)
        )
        extent = *across, *down[::-1]
        aspect = np.ptp(across) / np.ptp(down) * np.clip(len(y) / len(x), 1 / _FLATTEST, _FLATTEST)
        image = target.imshow(values, **{"extent": extent, "aspect": aspect} | style)
        target.figure.colorbar(image, cax=target.inset_axes(_COLOUR_BAR))
        return image

    def label(
        self,
        visual: str,
        style: dict[str, Any],
        _: Any,
        target: Any,
        *,
        var_name: str,
        sel: Any,
        isel: Any,
    ) -> Any:
        panel = self._panel(var_name, isel)
        if visual == "title":
            text = self._labeller.make_label_flat(var_name, sel, isel)
            text += f": {panel.remark}" if panel.remark else ""
        else:
            text, axis = getattr(panel, visual), f"{visual[0]}ticks"
            if ticks := getattr(panel, axis):
                labels = list(map(self._escape, ticks.labels))
                crowded = axis == "xticks" and len(labels) * max(map(len, labels)) > _CROWDED
                slant = {"rotation": 90} if crowded else {}
                getattr(self._backend, axis)(ticks.positions, labels, target, **slant)
        # Labels that the user writes, in a labeller or in `visuals`, may hold markup on purpose.
        stock = type(self._labeller).__module__ == BaseLabeller.__module__
        plain = visual != "title" or (stock and not isinstance(self._labeller, MapLabeller))
        style = dict(style)
        text = style.pop("text", self._escape(text) if plain else text)
        return getattr(self._backend, visual)(text, target, **style)

    def sel_to_str(self, sel: Mapping[str, Any], _: Any) -> str:
        """Label a series in the legend."""
        return self._escape(str(sel["series"]))


def stems(x: Array, bottom: Any, top: Any) -> tuple[Array, Array]:
    """Return the points of one line that is broken into a vertical stroke at each x."""
    return np.repeat(x, 3), np.column_stack(np.broadcast_arrays(bottom, top, np.nan)).ravel()


def largest(values: Array) -> Array:
    """Return where the values are that get a stroke: the largest in size."""
    return np.argsort(-np.abs(values))[:MAX_STROKES]


def points(visual: str, series: str, x: Array, y: Array) -> Mark:
    """Return points that shrink as they grow in number."""
    size = float(np.clip(1500 / max(len(x), 1), 1, 16))
    return Mark(visual, series, "scatter", (x, y), {"size": size, "width": 0})
