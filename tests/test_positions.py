"""Who meets whom, from the ranks' reports alone."""

import random

import pytest

from lightning_ddp_patches.ranks.appointments import Appointments
from lightning_ddp_patches.ranks.masks import mask_of, members_of
from lightning_ddp_patches.ranks.positions import Channel, Place, Position, Question, Report, Segment, Topic, settle
from lightning_ddp_patches.ranks.tallies import tallies_of

HERE, EARLIER, LATER = Segment(3, 1), Segment(3, 0), Segment(4, 0)
PAIR, TO_RANK_ONE = Channel("group", (0, 1)), Channel("messages", (0, 1))


def asks(topic=Topic.STEP_VALUE, segment=HERE, stage=None, value=0.0, point=0):
    position = Position(Place(segment, stage or 0, point), question=Question(topic, None, segment, stage))
    return Report(position, {}, {}, tallies_of(value=value))


def runs(segment=HERE, stage=0, waits_in=None, **fields):
    counts = {waits_in: 1} if waits_in else {}
    return Report(Position(Place(segment, stage), **fields), counts, counts, {})


def answered(*reports):
    answer = settle(list(reports))
    return answer and members_of(answer.askers)


@pytest.mark.parametrize("seed", range(5))
def test_an_or_of_masks_is_a_union(seed):
    first, second = (set(random.Random(seed + each).sample(range(300), 20 * seed)) for each in (0, 99))
    assert members_of(mask_of(first) | mask_of(second)) == sorted(first | second)


def test_all_come():
    answer = settle([asks(value=1), asks(value=2), asks(value=6)])
    assert (answer.all_came, answer.tallies["value"].reduced("mean"), answer.others) == (True, 3, {})


@pytest.mark.parametrize("other", [runs(), runs(EARLIER), runs(stage=9), runs(has_ended=True)])
def test_a_rank_that_may_yet_come_is_awaited(other):
    assert answered(asks(), other) is None


@pytest.mark.parametrize("other", [runs(LATER), runs(Segment(3, 2)), runs(has_left=True)])
def test_one_that_has_begun_a_later_collective_or_has_left_is_not(other):
    assert answered(asks(), other, asks()) == [0, 2]


def test_a_question_of_one_stage_is_passed_in_the_next():
    assert [answered(asks(stage=2), runs(stage=stage)) for stage in (2, 3)] == [None, [0]]


def test_of_two_questions_the_earlier_is_given_up_and_in_a_tie_the_one_listed_first():
    assert answered(asks(Topic.STOP, point=1), asks(Topic.EPOCH_END)) == [1]
    assert answered(asks(Topic.EPOCH_END), asks(Topic.STOP)) == [1]
    assert answered(asks(Topic.EPOCH_END), asks(Topic.STOP), runs()) is None


def test_a_rank_in_a_smaller_group_is_awaited_unless_that_group_needs_an_asker():
    assert answered(runs(waits_in=PAIR), runs(), asks()) is None
    assert answered(runs(waits_in=PAIR), asks(), asks()) == [1, 2]


def test_so_is_one_that_receives():
    has_sent = asks()._replace(issued={TO_RANK_ONE: 1})
    assert answered(has_sent, runs(waits_in=TO_RANK_ONE)) is None
    (position,) = settle([asks(), runs(waits_in=TO_RANK_ONE)]).others
    assert position.waits_elsewhere


@pytest.mark.parametrize("seed", range(30))
def test_when_all_ranks_wait_some_are_answered(seed):
    dice = random.Random(seed)
    reports = [asks(dice.choice(list(Topic)), dice.choice([HERE, LATER]), point=dice.randrange(2)) for _ in range(5)]
    ranks = answered(*reports)
    question = reports[ranks[0]].position.question
    assert ranks == [rank for rank, each in enumerate(reports) if each.position.question == question]


@pytest.mark.parametrize("accumulation", [1, 3])
def test_steady_questions_become_appointments(accumulation):
    appointments, kept = Appointments(), []
    for backwards in range(6):
        for turn, key in enumerate(["loss", "accuracy"] * accumulation):
            question = Question(Topic.STEP_VALUE, key, Segment(backwards, turn), None)
            kept.append(question == appointments.next)
            appointments.learn(question, is_among_batches=True)
    assert not kept[0]
    assert all(kept[len(kept) // 2 :])
    appointments.learn(question, is_among_batches=False)
    assert appointments.next is None
