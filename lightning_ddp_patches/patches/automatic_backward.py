"""Under automatic optimization DDP guesses the gradients from what `training_step` returns.

The guess misses parameters inside re-entrant checkpoints, gradients accumulated earlier, and a loss
that reaches no parameter. We average what backward really touched.
"""

from ..fit.fit import Fit
from ..patching.versions import Releases
from .patch import Patch


def _join(fit: Fit) -> None:
    fit.repairs_automatic = True


PATCH = Patch("automatic_backward", Releases("1.0"), join=_join)
