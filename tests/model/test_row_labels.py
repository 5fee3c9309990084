"""Labels for the observations, however they are held and ordered."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import pymc_mee as mee
from pymc_mee._model.layout import Layout
from pymc_mee._model.row_labels import read_row_labels
from pymc_mee._utils.axes import Axes

ROWS = list("abcde")
GROUPS = ["p", "p", None, "q", "r"]
CODES = [0, 0, -1, 1, 2]
MASKED = np.ma.masked_equal([7, 7, 0, 3, 5], 0)
SHUFFLE = [3, 0, 4, 2, 1]


def codes(given, coords=ROWS, own=None):
    axes = Axes({"y": ("row",)}, {"row": coords}, {"y": [own]})
    return read_row_labels(given, Layout({"y": (5,)}, axes), "cluster").tolist()


@pytest.mark.parametrize(
    "given",
    [
        GROUPS,
        ["p", "p", np.nan, "q", "r"],
        MASKED,
        list(MASKED),
        np.ma.masked_equal(list("ppxqr"), "x"),
        da.from_array(MASKED, chunks=2),
        pd.Categorical(GROUPS),
        pd.Series(GROUPS),
        pd.Series([2**60, 2**60, None, 2**61, 1], dtype="Int64"),
        pd.to_datetime(["2020", "2020", None, "2021", "2019"]),
        pd.Series(GROUPS, ROWS, dtype="category").iloc[SHUFFLE],
        pd.Series([*GROUPS, "s"], [*ROWS, "f"])[::-1],
        pd.DataFrame({"group": GROUPS}, ROWS).iloc[SHUFFLE],
        pl.Series(GROUPS, dtype=pl.Categorical),
        pl.DataFrame({"y": GROUPS}),
        pa.array(GROUPS),
        pa.chunked_array([pa.array(MASKED.tolist()).dictionary_encode()]),
        xr.DataArray(GROUPS, {"row": ROWS})[SHUFFLE],
        xr.Dataset({"y": ("row", GROUPS)}, {"row": ROWS}).isel(row=SHUFFLE),
        {"y": pd.Series(GROUPS, ROWS).iloc[SHUFFLE]},
    ],
    ids=lambda given: type(given).__name__,
)
def test_every_container_gives_the_same_codes(given):
    assert codes(given) == CODES


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([10, 3, 7, 8, 2]),
        pd.date_range("2020", periods=5),
        pd.date_range("2020", periods=5, tz="UTC"),
        pd.MultiIndex.from_arrays([list("aabbc"), [1, 2, 1, 2, 1]], names=["site", "visit"]),
    ],
)
def test_labels_pair_with_the_coords_or_with_the_observations_own(index):
    given = pd.Series(GROUPS, index).iloc[SHUFFLE]
    assert codes(given, coords=tuple(index)) == CODES
    assert codes(given, coords=ROWS, own=index) == CODES
    assert codes(given, coords=range(5), own=index) == CODES


def test_row_numbers_pair_by_position_unless_they_carry_the_name_of_the_dim():
    assert codes(pd.Series(GROUPS, SHUFFLE), coords=range(5)) == CODES
    assert codes(pd.Series(GROUPS, [9, 8, 1, 2, 4])) == CODES
    assert codes(xr.DataArray(GROUPS, {"row": range(5)})[SHUFFLE], coords=range(5)) == CODES


def test_each_axis_finds_its_dim():
    axes = Axes({"y": ("site", "year"), "z": ("site",)}, {"site": ["p", "q"], "year": [2001, 2002]})
    layout = Layout({"y": (2, 2), "z": (2,)}, axes)
    by_site = pd.Series(["far", "near"], ["q", "p"])
    assert read_row_labels(by_site, layout, "cluster").tolist() == [0, 0, 1, 1, 0, 1]
    transposed = pd.DataFrame({"q": ["b", "a"], "p": ["a", "a"]}, [2002, 2001])
    assert read_row_labels({"y": transposed}, layout, "cluster").tolist() == [0, 0, 0, 1, -1, -1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (GROUPS[:4], r"`cluster` has shape \(4,\)"),
        ({"z": GROUPS}, "'z', which is not an observed variable"),
        (pd.Series(GROUPS, list("abcdx")), "no entry for 'e'"),
        (pd.Series(GROUPS, list("ABCDE")), "no entry for 'a'"),
        (pd.Series(GROUPS, list("abcda")), "repeat the label 'a'"),
        (pd.Series(GROUPS, SHUFFLE), "need not be labels"),
        (pd.Series([[1]] * 5), "numbers, text or dates"),
    ],
)
def test_what_cannot_be_paired_is_refused(given, message):
    with pytest.raises(mee.ModelError, match=message):
        codes(given, own=pd.RangeIndex(5))


@pytest.mark.parametrize(
    "coords",
    [
        [("a", visit) for visit in range(5)],
        pd.date_range("2020", periods=5, tz="UTC"),
        pd.date_range("2020", periods=5).date,
    ],
)
def test_the_labels_of_a_result_can_be_passed_back(coords):
    layout = Layout({"y": (5,)}, Axes({"y": ("row",)}, {"row": tuple(coords)}))
    given = layout.dataset(np.array([0, 0, np.nan, 1, 2])).isel(row=SHUFFLE)
    assert read_row_labels(given, layout, "folds").tolist() == CODES
