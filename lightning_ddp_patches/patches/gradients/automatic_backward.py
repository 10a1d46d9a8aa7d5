"""Under automatic optimization DDP guesses the gradients from what `training_step` returns.

The guess misses parameters inside re-entrant checkpoints, gradients accumulated earlier, and a loss
that reaches no parameter. We average what backward really touched.
"""

from ...fit.listener import override
from ...patching.versions import Releases
from ..patch import Patch


class AutomaticBackward(Patch):
    name = "automatic_backward"
    repairs = "gradients that DDP does not foresee"
    releases = Releases("1.0")

    @override
    def drives_backward(self) -> bool:
        return self.fit.is_automatic
