"""What stock would have got wrong in a reduction, in the words of the record, and the faults that we leave loud."""

from __future__ import annotations

import enum

from ..patching.messages import PREFIX
from ..patching.settings import ENABLE_VARIABLE, FULL_ENGINE

_BY_SETTING = f"{ENABLE_VARIABLE}={FULL_ENGINE} repairs this, by sending the gradients only after each backward."
RETRY_REFUSED = (
    f"{PREFIX}a backward raised after torch's reducer had begun, which cannot be taken back (\"Expected to have "
    f'finished reduction"). So the job cannot go on, or try again. {_BY_SETTING}'
)
_NOTES = {
    "Expected to mark a variable ready only once": (
        f"a parameter got a second gradient, from a graph that did not show that it might. {_BY_SETTING}"
    ),
    "parse": "a sparse gradient can be averaged only if it comes from an Embedding or EmbeddingBag with sparse=True.",
}


class Fault(enum.Enum):
    """Each value takes `names`, of parameters, and `step`."""

    UNUSED = "{names} got no gradient {step}. Stock would have crashed. A rank that lacks a gradient counts as zero"
    NEW = (
        "{names} became trainable {step}, as on all ranks. Stock would have trained different models. "
        "The gradients were averaged"
    )
    MOVED = "{names} changed type or device {step}. Stock would have crashed or lost sight of them. They were averaged"
    HIDDEN = "the graph did not show all gradients {step}, as with a checkpoint. Stock would have crashed or missed some. They were averaged"  # noqa: E501
    LOCAL = (
        "{names} had only an accumulated gradient {step}. Stock would have crashed or not averaged it. It was averaged"
    )
    NO_GRADIENT = "the loss reached no parameter {step}. Stock would have crashed or hung. It counted as zero"


def add_note(error: BaseException) -> None:
    """Append the remedy to one of the errors with which torch's reducer refuses a gradient."""
    if isinstance(error, RuntimeError) and PREFIX not in str(error):
        for words, note in _NOTES.items():
            if words in str(error):
                error.args = (f"{error}\n{PREFIX}{note}",)
                return
