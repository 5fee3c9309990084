"""The data of a formula's terms, each with the way to compute it for the rows of another table."""

import re
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytensor
from pytensor.graph.basic import Variable

from pymc_mee._utils.errors import ModelError
from pymc_mee._utils.typing import Array
from pymc_mee._utils.user_data import as_array

ROWS = "__obs__"  # Bambi's dim of the observations


@dataclass(frozen=True)
class Encoding:
    """How one `pm.Data` follows from a table, whose `columns` it needs."""

    label: str
    columns: Collection[str]
    function: Callable[[pd.DataFrame], Array]

    def __call__(self, table: pd.DataFrame) -> Array:
        for column in self.columns:
            if column not in table:
                raise ModelError(f"The new rows have no column '{column}'. Add it.")
            if (missing := table[column].isna()).any():
                raise ModelError(
                    f"The new '{column}' is missing in row {missing.idxmax()!r}. Fill it in or "
                    "drop the row."
                )
        try:
            with np.errstate(all="ignore"):
                return np.asarray(self.function(table), float)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The term '{self.label}' cannot be computed for the new rows: "
                f"{str(error).rstrip('.')}. Give each column the type that it had in the fit, and "
                "only categories and groups that the fit has seen."
            ) from error


def encoded_data(name: str, values: Array, encoding: Encoding) -> Variable:
    """Return a variable for `values`, of any number of rows, that bears its encoding."""
    data = pytensor.shared(values, name, shape=(None, *values.shape[1:]), borrow=True)
    data.tag.encoding = encoding
    return data


def encodings_of(data: Mapping[str, Variable]) -> dict[str, Encoding]:
    """Return the encodings of those variables that come from a formula."""
    return {name: x.tag.encoding for name, x in data.items() if hasattr(x.tag, "encoding")}


def as_table(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Join columns by their labels. A single value stands for the same in every row."""
    plain = {
        name: x if isinstance(x, pd.Series) or np.isscalar(x) else as_array(x, f"The new '{name}'")
        for name, x in columns.items()
    }
    try:
        table = pd.DataFrame(plain, [0] if all(map(np.isscalar, plain.values())) else None)
    except ValueError as error:
        raise ModelError(f"The new columns do not make a table: {error}.") from None
    if table.empty:
        raise ModelError("The new table is empty. Give it at least one row.")
    return table


def term_encoding(term: Any, design: Any, shape: tuple[int, ...]) -> Encoding:
    """Return the encoding of a term of `formulae`, whose data have this `shape` in one row."""
    columns = sorted(term.var_names & set(design.data.columns))
    return Encoding(term.name, columns, partial(_evaluate, _detached(term, design), shape))


def group_encoding(factor: Any, design: Any) -> Encoding:
    """Return the encoding of a grouping factor as the number of each row's group."""
    dummies = term_encoding(factor, design, (-1,))
    return Encoding(factor.name, dummies.columns, partial(_group_numbers, dummies.function))


def trials_encoding(response: Any, design: Any) -> Encoding:
    """Return the encoding of the n in the response ``p(y, n)``."""
    trials = response.components[0].call.args[1]
    columns = [name for name in design.data.columns if name == getattr(trials, "name", None)]
    return Encoding(response.name, columns, partial(_evaluate, _detached(response, design), ()))


def total_encoding(response: Any, design: Any) -> Encoding:
    """Return the encoding of the sum of the counts in a multinomial response."""
    counts = term_encoding(response, design, (-1,))
    return replace(counts, function=lambda table: counts.function(table).sum(axis=1))


def constant_encoding(label: str, value: float) -> Encoding:
    """Return the encoding that gives every new row the same value."""
    return Encoding(label, (), lambda table: np.full(len(table), value))


def refusal(message: str) -> Encoding:
    """Return the encoding of data that new rows cannot have."""

    def refuse(table: pd.DataFrame) -> Array:
        raise ModelError(message)

    return Encoding("", (), refuse)


def _evaluate(term: Any, shape: tuple[int, ...], table: pd.DataFrame) -> Array:
    return np.reshape(term.eval_new_data(table), (len(table), *shape))


def _group_numbers(dummies: Callable[[pd.DataFrame], Array], table: pd.DataFrame) -> Array:
    if not (found := dummies(table)).any(axis=1).all():  # `formulae` can be told to allow that
        raise ValueError("some groups were not in the data of the fit")
    return found.argmax(axis=1)


def _detached(term: Any, design: Any) -> Any:
    """Copy a term without its data, and with only those of the caller's names that it uses."""
    names = set(re.findall(r"\w+", term.name)) - set(design.data.columns)
    term = copy(term)
    term.data, term.components = None, list(map(copy, getattr(term, "components", ())))
    for component in term.components:
        component.value = None
        if (env := getattr(component, "env", None)) is not None:
            used = {name: env.namespace[name] for name in names if name in env.namespace}
            component.env = type(env)([used])
    return term
