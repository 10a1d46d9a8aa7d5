"""A listener's methods are checked against the moments of a fit."""

import pytest

from lightning_ddp_patches.fit.listener import FitListener


def test_a_misspelt_moment_is_an_error():
    with pytest.raises(TypeError, match="on_bacth_end"):
        type("Misspelt", (FitListener,), {"on_bacth_end": lambda self: None})
