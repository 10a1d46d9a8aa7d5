"""What the profiler and the logger show, and with them what a steady step does not do."""

import logging
from collections import Counter

import pytest
import torch
from harness import programs
from harness.program import train
from harness.ranks import launch

PREFIX = "lightning_ddp_patches::"


def ranges(program, steps):
    with torch.autograd.profiler.profile() as profile:
        train(type("Counted", (program,), {"steps": steps}))
    return Counter(each.name[len(PREFIX) :] for each in profile.function_events if each.name.startswith(PREFIX))


def ranges_of_later_steps(program, **settings):
    def run():
        more = ranges(program, 10)
        more.subtract(ranges(program, 8))
        return {name: count / 2 for name, count in more.items() if count}

    return launch(run, **settings)[0].value


def test_a_healthy_backward_has_no_phase_of_ours():
    assert ranges_of_later_steps(programs.HarmlessFunction) == {}


@pytest.mark.parametrize(("program", "backwards"), [(programs.Checkpointed, 1), (programs.Gan, 2)])
def test_on_the_full_engine_a_steady_backward_has_one_vote_and_no_walk(program, backwards):
    seen = ranges_of_later_steps(type("Strict", (program,), {"ddp": programs.STRICT}), enable="full_engine")
    assert seen.keys() == {"start_sync", "end_vote", "wait_for_bucket", "copy_back"}
    assert seen["end_vote"] == backwards


def test_where_stock_walks_the_graph_so_do_we():
    seen = ranges_of_later_steps(programs.SharedCheckpoint, enable="full_engine")
    assert [seen.get(name) for name in ("walk_graph", "start_vote", "end_vote")] == [1, None, 1]


def test_one_with_collectives_of_its_own_keeps_the_early_vote():
    assert ranges_of_later_steps(programs.CollectiveInBackward) == {"walk_graph": 1, "start_vote": 1}


def test_the_logger_says_what_each_backward_decided_and_why():
    def run():
        lines, logger = [], logging.getLogger("lightning_ddp_patches")
        logger.setLevel(logging.DEBUG)
        logger.addFilter(lambda record: lines.append(record.getMessage()))
        train(type("OneBucket", (programs.Healthy,), {"ddp": (("bucket_cap_mb", 25),)}))
        return lines

    lines = launch(run, enable="full_engine")[0].value
    assert (
        lines[0]
        == "backward in step 0 of epoch 0 planned buckets [] (there are no buckets yet), needed [0], and found [] late"
    )
    assert "[0] (voted)" in lines[1]
    assert "[0] (steady, with no vote)" in lines[4]
