"""The decisions that need no second rank: the full engine's plans and predictions."""

import itertools
import random
from types import SimpleNamespace

import pytest

from lightning_ddp_patches.fit.listener import FitListener
from lightning_ddp_patches.gradients.engines.engine import SyncRule
from lightning_ddp_patches.gradients.engines.full.backward_pass import BackwardPass
from lightning_ddp_patches.gradients.engines.full.prediction import GradientPredictor, Plan, PlanHistory
from lightning_ddp_patches.gradients.engines.full.streams import GradientStreams
from lightning_ddp_patches.gradients.engines.full.votes import StartVote
from lightning_ddp_patches.gradients.engines.graph import Graph
from lightning_ddp_patches.gradients.engines.parameter_index import Reach
from lightning_ddp_patches.ranks.collectives import Alike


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
    plan = StartVote(0b101, Alike(0, len(set(signatures)) == 1), 0, 0, 0)._replace(**changes).plan([7])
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
        if len(backward.arrivals) >= backward.arrivals_awaited:
            backward.send_full_buckets()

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


def test_a_misspelt_moment_is_an_error():
    with pytest.raises(TypeError, match="on_bacth_end"):
        type("Misspelt", (FitListener,), {"on_bacth_end": lambda self: None})
