"""Which buckets a backward sends while it runs: from earlier backwards if they were steady, and else by a vote."""

from __future__ import annotations

from ....patching.messages import log
from ....ranks.collectives import Alike
from ....ranks.coordinator import Coordinator
from ....ranks.masks import mask_of, members_of
from ..tracing import phase
from .backward_pass import BackwardPass
from .layout import Layout
from .prediction import GradientPredictor, Plan, PlanHistory
from .votes import EndVote, StartVote


class Planner:
    def __init__(self, coordinator: Coordinator, layout: Layout, as_views: bool, finds_unused: bool) -> None:
        self._coordinator, self._layout = coordinator, layout
        self._as_views, self._finds_unused = as_views, finds_unused
        self._history = PlanHistory()  # agreed between the ranks
        self.has_collectives = False  # agreed too: some backward has had collectives of its own
        self._predictor = GradientPredictor()  # this rank's own

    @property
    def needs_graph(self) -> bool:
        # Where stock lets graphs differ, a first collective may come in the very step in which they do.
        return self._history.prediction is None or self._finds_unused

    def follow_steady_plan(self, backward: BackwardPass) -> None:
        """If there is one."""
        if self._history.prediction:
            backward.follow(self._history.prediction)
            # Every rank that has a collective in backward sees this, so all of them hold their buckets.
            if backward.has_company or (backward.reach and self._predictor.has_new_function(backward.reach)):
                backward.hold_buckets()

    def vote_on_plan(self, backward: BackwardPass, parameters_moved: bool) -> None:
        reach = backward.reach
        assert reach is not None, "without a steady plan the graph is walked"
        expected = None if backward.arrivals else self._predictor.expect(reach)
        if not self._layout.buckets:
            backward.follow(Plan((), expected, "there are no buckets yet"))
            return
        slots = mask_of([*(backward.arrivals or expected or reach.visible), *backward.due])
        mine = StartVote(
            buckets=mask_of([bucket.index for bucket in self._layout.needed_for(slots)]),
            graph=Alike(reach.signature),
            hides_gradients=expected is not reach.visible,
            may_communicate=self.has_collectives or backward.has_company or self._predictor.has_new_function(reach),
            parameters_moved=parameters_moved,
        )
        with phase("start_vote"):
            vote = self._coordinator.vote(mine)
        backward.follow(vote.plan(expected))

    def is_sure_to_synchronise(self, backward: BackwardPass) -> bool:
        reach = backward.reach
        if backward.is_awaited(bool(reach and reach.functions), self.has_collectives):
            return True
        return bool(reach and (reach.visible or self._predictor.expect(reach)))

    def may_hide_gradients(self, backward: BackwardPass) -> bool:
        return backward.reach is not None and self._predictor.may_hide_gradients(backward.reach)

    def learn(self, backward: BackwardPass, vote: EndVote, layout_changed: bool) -> None:
        if vote.parameters_changed:
            self._predictor.forget_slots()
        elif backward.reach is not None:
            self._predictor.learn(backward.reach, backward.arrivals)
        if layout_changed or vote.parameters_changed:
            self._history.clear()
        self.has_collectives |= bool(vote.had_collectives)
        # A wrong plan cannot be taken back where a hook has seen it, or views have lost the local gradients to it.
        must_vote = self.has_collectives or vote.has_hook or self._as_views or vote.parameters_changed
        is_steady = vote.ranks_were_alike and not must_vote
        needed = [bucket.index for bucket in self._layout.needed_for(vote.dense)]
        plan = Plan(needed, backward.arrivals, "steady, with no vote", is_steady=True) if is_steady else None
        self._history.record((vote.gradients, vote.order), plan)
        if backward.plan:
            planned, late = list(backward.plan.buckets), members_of(vote.late_buckets)
            message = "backward%s planned buckets %s (%s), needed %s, and found %s late"
            log.debug(message, self._coordinator.step, planned, backward.plan.reason, needed, late)
