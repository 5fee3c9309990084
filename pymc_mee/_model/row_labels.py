"""A label for each observation, such as its fold or its cluster."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_mee._model.layout import Layout
from pymc_mee._utils.arguments import check_observed_names
from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_array, as_columns, as_vector, in_memory, is_frame


def read_row_labels(given: Any, layout: Layout, argument: str) -> Array:
    """Return a code for the label of each row, in order of appearance, and −1 where there is none.

    `given` serves every observed variable, or is a mapping or a frame with an entry for each. Equal
    labels get one code across variables. `argument` names it in messages.
    """
    by_variable = _by_variable(in_memory(given), layout, argument)
    labels, what = np.full(layout.size, None, object), f"The entries of `{argument}`"
    for name, part in layout.split(labels).items():
        aligned = layout.axes.align(by_variable.get(name), name, part.shape, what)
        values = as_array(aligned.values, what)
        if values.dtype.kind in "mM":  # as objects, their values would depend on their unit
            values = pd.Index(values.ravel()).to_numpy(object).reshape(values.shape)
        try:
            part[...] = values
        except ValueError:
            raise ModelError(
                f"`{argument}` has shape {values.shape}, but '{name}' has shape {part.shape}. Give "
                "a label for each observation, in a dict if the observed variables differ in shape."
            ) from None
    try:
        return pd.factorize(labels)[0]
    except TypeError as error:
        raise ModelError(f"{what} must be numbers, text or dates ({error}).") from None


def _by_variable(given: Any, layout: Layout, argument: str) -> Mapping[str, Any]:
    names = layout.shapes
    if is_frame(given) and not set(given.columns) <= set(names):
        vectors = all(len(shape) < 2 for shape in names.values())
        return dict.fromkeys(names, as_vector(given) if vectors else given)
    if not is_frame(given) and not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    columns = as_columns(given, argument)
    check_observed_names(argument, columns, names, ", or give a Series that is indexed by the rows")
    return columns
