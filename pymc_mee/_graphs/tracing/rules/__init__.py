"""How each kind of Op is lowered. Importing a module registers its rules."""

from pymc_mee._graphs.tracing.rules import (
    arithmetic,
    control,
    linalg,
    movement,
    ode,
    opaque,
    scan,
    shapes,
)

__all__ = ["arithmetic", "control", "linalg", "movement", "ode", "opaque", "scan", "shapes"]
