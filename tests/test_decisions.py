"""The decisions that need no second rank: plans, predictions, and the meaning of a row of standings."""

import functools
import itertools
import operator
import random
from types import SimpleNamespace

import pytest
from lightning_ddp_patches.ranks.addresses import Host, dialling_address, listening_address
from lightning_ddp_patches.ranks.bits import both_ways, is_unanimous, mask_of, members_of
from lightning_ddp_patches.ranks.channel import FAN_OUT, children_of, parent_of
from lightning_ddp_patches.ranks.standings import Operation, Outcome, Standing, looks_deadlocked, outcome

from lightning_ddp_patches.fit.listener import FitListener
from lightning_ddp_patches.gradients.engines.engine import SyncRule
from lightning_ddp_patches.gradients.engines.full.backward_pass import BackwardPass
from lightning_ddp_patches.gradients.engines.full.prediction import GradientPredictor, Plan, PlanHistory
from lightning_ddp_patches.gradients.engines.full.streams import GradientStreams
from lightning_ddp_patches.gradients.engines.full.votes import StartVote
from lightning_ddp_patches.gradients.engines.graph import Graph
from lightning_ddp_patches.gradients.engines.parameter_index import Reach


def merged(values):
    return functools.reduce(operator.or_, values)


@pytest.mark.parametrize("seed", range(20))
def test_an_or_of_masks_is_a_union_and_both_ways_shows_any_difference(seed):
    dice = random.Random(seed)
    sets = [set(dice.sample(range(300), dice.randrange(20))) for _ in range(3)]
    assert members_of(merged(map(mask_of, sets))) == sorted(set.union(*sets))
    value = dice.getrandbits(64) - 2**63
    assert is_unanimous(merged(map(both_ways, [value] * 3)))
    assert not is_unanimous(merged(map(both_ways, [value, value ^ 1 << dice.randrange(63), value])))


@pytest.mark.parametrize("size", [1, 2, 9, 10, 1024])
def test_the_tree_holds_every_rank_once(size):
    edges = [(rank, child) for rank in range(size) for child in children_of(rank, size)]
    assert edges == [(parent_of(child), child) for child in range(1, size)]
    assert all(len(children_of(rank, size)) <= FAN_OUT for rank in range(size))


def outcomes(*standings):
    row = {}
    for rank, standing in enumerate(standings):
        row[standing] = row.get(standing, 0) | 1 << rank
    return [outcome(row, each).name for each in standings if each.operation is not Operation.ELSEWHERE]


BACKWARD, ELSEWHERE = Standing(Operation.BACKWARD_END), Standing(Operation.ELSEWHERE)
STEP = Standing(Operation.OPTIMIZER_STEP, subject=1)


@pytest.mark.parametrize(
    ("standings", "expected"),
    [
        ([BACKWARD, ELSEWHERE._replace(progress=9, collectives=9, is_still=True, is_in_collective=True)], ["WAIT"]),
        ([BACKWARD, STEP], ["WAIT", "DROPPED"]),
        ([BACKWARD, Standing(Operation.END), ELSEWHERE], ["OUT_OF_STEP"] * 2),
        ([BACKWARD, Standing(Operation.BACKWARD_START)], ["OUT_OF_STEP"] * 2),
        ([STEP, ELSEWHERE], ["WAIT"]),
        ([STEP, STEP._replace(gives_up=True), ELSEWHERE], ["DROPPED"] * 2),
        ([STEP._replace(subject=2, progress=1), STEP], ["WAIT", "DROPPED"]),
        ([STEP._replace(subject=2), STEP], ["DROPPED", "WAIT"]),
        ([STEP, Standing(Operation.EMPTY_BACKWARD)], ["WAIT", "DROPPED"]),
        ([Standing(Operation.END), STEP._replace(progress=9)], ["WAIT", "DROPPED"]),
    ],
)
def test_the_meaning_of_a_row(standings, expected):
    assert outcomes(*standings) == expected


@pytest.mark.parametrize("seed", range(50))
def test_ranks_at_one_operation_decide_alike_and_some_rank_moves(seed):
    dice = random.Random(seed)
    operations = [each for each in Operation if each is not Operation.ELSEWHERE]
    standings = [Standing(dice.choice(operations), 0, progress=dice.randrange(2)) for _ in range(dice.randint(2, 6))]
    decided = {(each.operation, verdict) for each, verdict in zip(standings, outcomes(*standings))}
    assert len(decided) == len({each.operation for each in standings})
    assert len(decided) == 1 or {verdict for _, verdict in decided} != {Outcome.WAIT.name}


def test_a_deadlock_is_suspected_only_if_every_absent_rank_waits():
    blocked, ahead = (
        ELSEWHERE._replace(is_still=True, is_in_collective=True),
        ELSEWHERE._replace(is_still=True, collectives=1),
    )
    assert looks_deadlocked({STEP: 1, blocked: 2}, trusts_counter=False)
    assert not looks_deadlocked({STEP: 1, blocked: 2, ELSEWHERE._replace(is_still=True): 4}, trusts_counter=True)
    assert [looks_deadlocked({STEP: 1, ahead: 2}, trust) for trust in (True, False)] == [True, False]


def foresight(kinds):
    """For each backward: "v" if it needs a vote, "." if its plan was predicted, and "X" if a wrong one was."""
    history, marks = PlanHistory(), ""
    for kind in kinds:
        marks += "v" if history.prediction is None else "." if history.prediction.reason == kind else "X"
        history.record(kind, None if kind == "?" else Plan((), (), kind))
    return marks


def test_a_steady_pattern_is_predicted():
    assert foresight("a" * 8) == "vvvv...."
    assert foresight("ab" * 5) == "vvvvv....."
    assert foresight("?" * 8) == "v" * 8


def test_a_pattern_that_breaks_misleads_once_and_is_then_learned_whole():
    marks = foresight("aaaaab" * 10)
    assert marks.count("X") == 1
    assert marks.endswith("." * 36)


def test_a_rare_break_costs_a_few_votes():
    assert foresight(("a" * 200 + "b") * 3).count("v") <= 20


def test_noise_seldom_misleads():
    assert foresight(random.Random(0).choices("aab", k=2000)).count("X") <= 4


def test_hidden_gradients_are_expected_from_a_graph_of_the_same_shape():
    predictor, graph = GradientPredictor(), Reach([0], frozenset({"Checkpoint"}), signature=1)
    assert (predictor.expect(graph), predictor.has_new_function(graph)) == ([0], True)
    predictor.learn(graph, [0, 1, 1])
    predictor.learn(graph, [0, 2])
    assert (sorted(predictor.expect(graph)), predictor.has_new_function(graph)) == ([0, 1, 1, 2], False)
    assert predictor.expect(graph._replace(signature=2)) is None


@pytest.mark.parametrize(
    ("signatures", "changes", "buckets", "overlaps"),
    [
        ((1, 2), {}, [0, 2], True),
        ((1, 1), {"may_communicate": 1}, [0, 2], True),
        ((1, 2), {"may_communicate": 1}, [0, 2], False),
        ((1, 1), {"may_communicate": 1, "hides_gradients": 1}, [0, 2], False),
        ((1, 1), {"parameters_moved": 1}, [], False),
    ],
)
def test_the_plan_that_follows_from_a_vote(signatures, changes, buckets, overlaps):
    plan = StartVote(0b101, merged(map(both_ways, signatures)), 0, 0, 0)._replace(**changes).plan([7])
    assert (list(plan.buckets), plan.expected == [7]) == (buckets, overlaps)


@pytest.mark.parametrize("seed", range(30))
def test_a_bucket_leaves_with_the_gradient_that_fills_it_and_those_before_it(seed):
    dice, left_at, last_at = random.Random(seed), [], []
    buckets = [type("Bucket", (), {"index": index})() for index in range(3)]
    bucket_of = {slot: buckets[slot % 3] for slot in range(9)}
    expected = dice.sample([*range(10), 4], 11)  # one has no bucket, and one comes twice
    surprise = dice.randrange(9)

    def send(bucket, is_last):
        left_at.append(len(backward.arrivals))

    backward = BackwardPass(
        Graph(), SyncRule.ALWAYS, False, SimpleNamespace(buckets=buckets, bucket_of=bucket_of), send
    )
    backward.follow(Plan(range(3), expected, ""))
    backward.on_last_gradient = lambda: last_at.append(len(backward.arrivals))
    for slot in [*expected, surprise]:
        backward.arrivals.append(slot)
        if len(backward.arrivals) >= backward.next_look:
            backward.look()

    full_at = [max(n for n, slot in enumerate(expected, 1) if bucket_of.get(slot) is each) for each in buckets]
    assert left_at == list(itertools.accumulate(full_at, max))
    assert (last_at, backward.late_buckets()) == ([11, 12], [surprise % 3])


def test_packing_waits_for_every_other_stream_that_wrote_a_gradient():
    class Stream(str):
        def wait_stream(self, other):
            waits.append((self, other))

    waits, current = [], [None]
    streams = GradientStreams(lambda: Stream(current[0]))
    for slot, current[0] in enumerate(["constructor", "constructor", "default"]):
        streams.note(slot)
    streams.wait()
    assert waits == [("default", "constructor")]


def test_addresses(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "master")
    home, other = Host("master", "127.0.1.1"), Host("worker", "192.0.2.2")
    assert (listening_address(home, [home, home]), dialling_address(home, home, [home, home])) == ("127.0.1.1",) * 2
    assert (listening_address(home, [home, other]), dialling_address(other, home, [home, other])) == ("", "master")
    assert (listening_address(other, [home, other]), dialling_address(home, other, [home, other])) == ("192.0.2.2",) * 2


def test_a_misspelt_moment_is_an_error():
    with pytest.raises(TypeError, match="on_bacth_end"):
        type("Misspelt", (FitListener,), {"on_bacth_end": lambda self: None})
