"""A loader without `shuffle=True` keeps its order."""

from harness.jobs import Job, run


def test_keep_order_leaves_a_shuffled_loader_alone():
    assert run(Job, enable="keep_order") == run(Job, mode="off")
