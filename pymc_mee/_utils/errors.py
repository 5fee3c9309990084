"""The exceptions through which every refusal reaches the user."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pymc_mee._utils.typing import Array


class MEEError(Exception):
    """Base class of every error that pymc-mee raises."""


class ModelError(MEEError, ValueError):
    """The model or its data cannot be used as written."""


class InfeasibleError(MEEError):
    """No density within the bounds matches the data on average.

    Attributes
    ----------
    certificate : ndarray
        A direction ``d``, one entry per observation in the model's order, along which the data
        lie out of reach: ``d @ y <= min(d @ (phi + noise))``.
    observations : list of str
        The observations in conflict, weightiest first.
    noise_factor : float or None
        Widening every noise interval about its midpoint by this factor makes the data feasible.
    half_widths : ndarray or None
        Giving each exact balance its entry as a half-width, and relaxing each inequality by its
        entry, makes the data feasible. Entries are in their observations' own units, and 0 outside
        the conflict. Where `noise_factor` is also set, both changes are needed.
    half_width : float or None
        One number that can take the place of `half_widths`, on every exact balance and inequality.
        It suits only balances that share a unit.
    on_boundary : bool
        Whether the data can be met, but only by a distribution that has no density.
    bounds : tuple of float or None
        From `reweight`, where only its `bounds` cannot be met: wider ones that can.
    """

    def __init__(
        self,
        message: str,
        *,
        certificate: Any = None,
        observations: Sequence[str] = (),
        noise_factor: float | None = None,
        half_width: float | None = None,
        half_widths: Array | None = None,
        on_boundary: bool = False,
        bounds: tuple[float, ...] | None = None,
    ) -> None:
        super().__init__(message)
        self.certificate = certificate
        self.observations = list(observations)
        self.noise_factor = noise_factor
        self.half_width = half_width
        self.half_widths = half_widths
        self.on_boundary = on_boundary
        self.bounds = bounds


class LastState(NamedTuple):
    """Where an unconverged solve stood; NaN outside the block that failed."""

    multipliers: Array
    fitted: Array
    mean: Array
    sd: Array
    mean_error: Array
    residual: float


class ConvergenceError(MEEError):
    """The computation did not reach its tolerance within its budget.

    Attributes
    ----------
    state : object
        The last state, for inspection only. From `fit` it has the flat arrays ``multipliers``,
        ``fitted``, ``mean``, ``sd`` and ``mean_error``, and the ``residual`` reached.
    """

    def __init__(self, message: str, *, state: Any = None) -> None:
        super().__init__(message)
        self.state = state


class TimeLimitError(ConvergenceError):
    """The time limit has passed. Nothing may catch this and go on, or results would vary."""
