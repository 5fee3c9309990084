"""Starts from damaged groups, and from format version 1."""

import hashlib

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr

import pymc_mee as mee
from pymc_mee._fitting.scale_errors import scale_errors

GROUP = np.arange(12) % 2
Y = np.cos(2.0 * GROUP) + 0.3 * np.sin(37 * np.arange(12))


def model(tau=None, y=Y):
    with pm.Model() as model:
        effect = pm.Normal("u", 0, tau() if tau else pm.HalfNormal("tau"), shape=2)
        pm.Normal("y", effect[GROUP], pm.HalfNormal("sigma"), observed=y)
    return model


def group_of(fit):
    return fit.sample(1, chains=1)["mee"].to_dataset()


def as_version_1(fit, bounds):
    group, digest = group_of(fit), hashlib.sha256(Y)
    for ends in bounds:
        digest.update(np.array(ends, float).tobytes())
    del group.attrs["scale_priors"]
    return group.assign_attrs(format_version=1, checksum=digest.hexdigest())


def test_damaged_group_is_refused_or_only_a_start():
    fit = mee.fit(built := model())
    group, edits = group_of(fit), []
    for name in (x for x in group.data_vars if not x.startswith("state:")):
        edits += [group.drop_vars(name), group.assign({name: group[name].astype(str)})]
        edits += [group.assign({name: factor * group[name]}) for factor in (-1.1, np.nan)]
    for name in ("format_version", "parameters", "observed", "checksum", "scale_priors", "seed"):
        edits += [group.assign_attrs({name: value}) for value in ("[3]", -1)]
        edits.append(
            group.drop_attrs().assign_attrs({k: v for k, v in group.attrs.items() if k != name})
        )
    refused = 0
    for edit in edits:
        try:
            xr.testing.assert_allclose(mee.fit(built, start=edit).mean, fit.mean)
        except mee.ModelError as error:
            refused += "`start`" in str(error) or pytest.fail(str(error))
    assert 0 < refused < len(edits)


def test_version_1_keeps_its_own_scales():
    # Another prior on the same range stands in for the rule by which those scales were set.
    old = mee.fit(model(lambda: pm.LogNormal("tau", -1, 0.01)))
    saved = as_version_1(old, [(0, np.inf)] * 2)
    restored = mee.fit(model(), start=saved)
    xr.testing.assert_equal(restored.scales, old.scales)
    assert np.all(np.linalg.eigvalsh(scale_errors(restored._estimation).covariance) > 0)
    assert mee.fit(model(y=Y + 0.01), start=saved).scales["tau"] > 0.5


@pytest.mark.parametrize(
    "effect",
    [
        lambda h: pt.exp(h / 2) * pm.Normal("z", shape=2),
        lambda h: pm.Uniform("z", -3 - h, 3 + h, shape=2),
    ],
)
def test_version_1_keeps_its_own_choice_of_scales(effect):
    def by_hand(y=Y):
        with pm.Model() as model:
            pm.Normal("y", effect(pm.Uniform("h", -1, 1))[GROUP], 0.3, observed=y)
        return model

    old = mee.fit(by_hand(), scales=[])
    restored = mee.fit(by_hand(), start=as_version_1(old, []))
    assert not restored.scales
    xr.testing.assert_allclose(restored.mean, old.mean)
    assert "h" in mee.fit(by_hand(Y + 0.01), start=as_version_1(old, [])).scales
    assert "h" in mee.fit(by_hand(), start=old).scales
