"""A large variable in one panel: a vector as a curve in its band, a matrix as an image."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_mee._plots.outputs import abscissa
from pymc_mee._plots.panels import Canvas, Mark, Panel, points, stems
from pymc_mee._utils.typing import Array

_EVEN = 1e-3  # steps that differ by less than this share are drawn as equal, as no eye could tell


def one_panel_each(names: Sequence[str]) -> xr.Dataset:
    """Return the facets that give each variable one panel."""
    return xr.Dataset(dict.fromkeys(names, 0))


def curve_panel(entries: xr.DataArray, bands: Mapping[str, Sequence[Array]]) -> Panel:
    """Show each series' flat centre, lower end and upper end at the `entries` of a vector."""
    [axis], marks = abscissa([entries]), []
    order = np.argsort(axis.values, kind="stable")
    x, index = axis.values[order], entries.values.ravel()[order]
    for series, (center, *ends) in bands.items():
        ends = [end[index] for end in ends]
        if axis.ticks is None:
            marks.append(Mark("band", series, "fill_between_y", (x, *ends), {"alpha": 0.25}))
            marks.append(Mark("mean", series, "line", (x, center[index])))
        else:  # labels that have no order
            marks.append(Mark("band", series, "line", stems(x, *ends), {"alpha": 0.5}))
            marks.append(points("mean", series, x, center[index]))
    label = "entry" if axis.label == "observation" else axis.label
    return Panel(marks, label, "value", axis.ticks)


def image_panel(entries: xr.DataArray, values: Array, series: str) -> Panel:
    """Show flat values at the `entries` of a matrix, whose first dim runs down the panel."""
    entries, places, labels = entries.squeeze(), [], []
    for dim in entries.dims[::-1]:
        own = entries[dim].values
        steps = np.diff(own.astype(float)) if own.dtype.kind in "iuf" else np.zeros(1)
        is_even = steps[0] != 0 and np.allclose(steps, steps[0], _EVEN, 0)
        places.append(own if is_even else np.arange(len(own)))
        labels.append("" if "_dim_" in str(dim) else str(dim) + " (position)" * (not is_even))
    mark = Mark("image", series, "image", (*places, values[entries.values]))
    return Panel([mark], labels[0], labels[1], remark=series)


def draw_images(
    canvas: Canvas, entries: Mapping[str, xr.DataArray], values: Array, series: str
) -> PlotCollection:
    """Draw flat values as one image for each variable."""
    return canvas.draw(
        one_panel_each(list(entries)),
        {series: "C0"},
        lambda name, _: image_panel(entries[name], values, series),
    )
