"""Type aliases shared by every layer."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
type Matrix = Any  # a NumPy array or a SciPy sparse array
type Label = Callable[[int], str]  # a flat index -> a name such as "y[Paris]"
