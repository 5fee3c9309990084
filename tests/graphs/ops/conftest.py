import pytensor
import pytest


@pytest.fixture(autouse=True)
def without_compilers():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield
