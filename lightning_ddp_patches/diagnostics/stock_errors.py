"""The errors with which stock ends a job, and the patches that repair them. For an audit, which runs on stock."""

from __future__ import annotations

_PATCH_OF_ERROR = {
    "Expected to have finished reduction": "rebuild_buckets",
    "has parameters that were not used in producing the loss": "rebuild_buckets",
    "returning None in distributed training is not supported": "skipped_batch",
    "expect_autograd_hooks_": "static_graph",
    "You seem to have configured a sampler in your DataLoader": "samplers",
    "inject a (distributed) sampler": "samplers",
}
_MARKED_TWICE = "Expected to mark a variable ready only once"


def repair_of(error: BaseException, is_automatic: bool) -> tuple[str, str] | None:
    """Return the patch that repairs this error of stock's, and the words of the error that show it."""
    patches = {**_PATCH_OF_ERROR, _MARKED_TWICE: "automatic_backward" if is_automatic else "manual_backward"}
    return next(((patch, words) for words, patch in patches.items() if words in str(error)), None)
