"""Under manual optimization backward runs inside DDP's `forward`, before the reducer is armed.

Lightning 1.0 does not average it, 1.1 averages only the first of a step, and later releases arm from
a guess that checkpoints and `inputs=` prove wrong. We average each `manual_backward` as it runs, and
a bare `loss.backward()` before its optimizer steps.
"""

from ..fit.bare_backward import BareBackward
from ..fit.fit import Fit
from ..fit.seams import fit_targets
from ..patching.targets import Target
from ..patching.versions import Releases
from .patch import Patch

_MANUAL_BACKWARD = Target("core", "LightningModule.manual_backward", 2)


def _join(fit: Fit) -> None:
    fit.repairs_manual = True
    BareBackward(fit)


PATCH = Patch("manual_backward", Releases("1.0"), lambda seams: [*fit_targets(seams), _MANUAL_BACKWARD], join=_join)
