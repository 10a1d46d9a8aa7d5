"""`estimated_stepping_batches` counts this rank's own shard, so a schedule that is built from it differs by rank."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ...fit.attendance import ranks_at_loader_setup
from ...fit.fit import changes_of
from ...patching.wrapping import Wraps
from ...releases.lightning import Internals
from ..loader_requests import changed, takes_part

# By trainer: the batches of this rank's first loader, and of the longest rank's.
_counts: weakref.WeakKeyDictionary[Any, tuple[float, float]] = weakref.WeakKeyDictionary()


def estimate_from_longest_shard(package: str, internals: Internals, wraps: Wraps) -> None:
    """The ranks compare their lengths when the loader is set up, because one rank may read the estimate alone."""
    trainer_class, setup = sys.modules[package].Trainer, internals.loop.loader_setup
    stock = getattr(trainer_class, "estimated_stepping_batches", None)
    if setup is None or setup.why_unusable(package) or not isinstance(stock, property):
        return

    def set_up(wrapped: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer = owner if isinstance(owner, trainer_class) else owner.trainer
        is_first = trainer.train_dataloader is None
        result = wrapped(*args, **kwargs)
        if is_first and trainer.train_dataloader is not None and takes_part(trainer, package, internals):
            ranks = ranks_at_loader_setup(trainer)
            if ranks:
                count = trainer.num_training_batches
                _counts[trainer] = count, ranks.highest([count])[0]
        return result

    def estimate(trainer: Any) -> Any:
        own = stock.__get__(trainer)  # which sets the loader up
        count, longest = _counts.get(trainer, (0, 0))
        is_same_loader = trainer.num_training_batches == count
        if not (is_same_loader and count < longest < float("inf")):
            return own
        with changed(trainer, internals.loop.batch_count, int(longest)):
            of_longest = stock.__get__(trainer)
        if of_longest != own:
            what = f"estimated_stepping_batches was {own} on rank {trainer.global_rank}, which has a shorter shard"
            outcome = f"On stock the ranks' schedules differ. It was made {of_longest}"
            changes_of(trainer).note("uneven_inputs", f"{what}. {outcome}", "estimate")
        return of_longest

    wraps.wrap(setup.owner(package), setup.name, set_up)
    wraps.replace(trainer_class, "estimated_stepping_batches", property(estimate, doc=stock.__doc__))
