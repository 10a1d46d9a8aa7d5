"""`watch` mode, pinned patches, and findings that reach the log."""

import io
import logging
import sys
import warnings

import pytest
import pytorch_lightning as pl
from harness.jobs import Job, failure, rank, run
from harness.ranks import attempt, launch, switch
from harness.releases import TORCH, quiet
from harness.verdicts import Sound, log_to, observe

import lightning_ddp_patches
from lightning_ddp_patches.releases.pytorch import collectives_issued


class Drifts(Job):
    def on_train_batch_end(self, *_):
        self.net[0].bias.data += rank()


def test_watch_repairs_nothing_and_finds_weights_that_differ():
    outcome = observe(Drifts, " Watch ")
    assert "after step 1 of this fit" in outcome.finding("weights-differ")
    assert (outcome.raised, len(outcome.warnings), outcome.run["patches"]) == ("", 1, [])
    assert outcome.logged.endswith("changed nothing in this fit, in which it found weights-differ\n")
    assert outcome.notes["weights"] == run(Drifts, mode="off")[0]["weights"]


def test_watch_does_not_raise_where_warnings_are_errors():
    class Pedantic(Drifts):
        def on_train_start(self):
            warnings.filterwarnings("error", "lightning_ddp_patches")

    outcome = observe(Pedantic, "watch")
    assert (outcome.raised, outcome.logged.count("[weights-differ]")) == ("", 1)


@pytest.mark.skipif(TORCH < (1, 9), reason="its group counts nothing")
def test_watch_sends_no_collective():
    class Counts(Sound):
        def on_train_end(self):
            self.notes["collectives"] = collectives_issued(self.trainer.model.process_group)

    assert run(Counts, mode="watch") == run(Counts, mode="off")
    assert {"weights-differ", "rates-differ"} <= set(observe(Counts, "watch").run["checked"])


@pytest.mark.parametrize("action", ["ignore", "always"])
def test_a_finding_reaches_a_log_file_and_the_console_once(action):
    def run_and_listen():
        file, sys.stderr = io.StringIO(), io.StringIO()
        logging.getLogger().handlers = [logging.StreamHandler(file), logging.StreamHandler(sys.stderr)]
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        warnings.simplefilter(action)
        Drifts().run()
        return file.getvalue().count("[weights-differ]"), sys.stderr.getvalue().count("[weights-differ]")

    assert [each.value for each in launch(run_and_listen)] == [(1, 1), (0, 0)]


@pytest.mark.parametrize(
    ("typed", "applied"),
    [
        (" Samplers, keep_order", ["samplers", "keep_order"]),
        ("uneven_inputs", ["automatic_backward", "skipped_batch", "uneven_inputs"]),
        ("rebuild_buckets,manual_backward", ["manual_backward", "rebuild_buckets"]),
    ],
)
def test_only_the_named_patches_run_with_those_that_they_need(typed, applied, monkeypatch):
    def states():
        switch(enable="all")
        return lightning_ddp_patches.status()["lightning"][0]["patches"]

    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_ONLY", typed)
    assert [name for name, each in launch(states, 1)[0].value.items() if each["state"] == "applied"] == applied


def test_a_pinned_job_gets_no_other_repair(monkeypatch):
    class Skips(Job):
        def training_step(self, ids, index):
            self.trainer.should_stop |= (rank(), index) == (0, 1)
            return super().training_step(ids, index)

    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_ONLY", "stop_together, automatic_backward, rebuild_buckets")
    outcome = observe(Skips, "on")
    assert outcome.run["patches"] == ["automatic_backward", "rebuild_buckets", "stop_together"]
    assert [each["patch"] for each in outcome.run["changes"]] == ["stop_together"]
    monkeypatch.setenv("LIGHTNING_DDP_PATCHES_ONLY", "stop_togehter")
    assert "LIGHTNING_DDP_PATCHES_ONLY names no patch called 'stop_togehter'" in failure(Skips)


def test_a_trainer_logs_nothing_of_our_entry_point():
    def construct():
        logged = io.StringIO()
        log_to(logged)
        pl.Trainer(**quiet())
        return logged.getvalue()

    assert "lightning_ddp_patches" not in launch(construct, 1, mode="off")[0].value


@pytest.mark.parametrize(
    ("typed", "skip", "applied"),
    [
        ("", "", []),
        (" Keep_Order , RANK_SEEDS ", "", ["rank_seeds", "keep_order"]),
        (" All ", "keep_order", ["rank_seeds", "exact_evaluation"]),
        ("all", "samplers logged_values", ["keep_order"]),
    ],
)
def test_naming_the_patches_that_are_off_by_default(typed, skip, applied):
    def states():
        return lightning_ddp_patches.status()["lightning"][0]["patches"]

    found = launch(states, 1, enable=typed, skip=skip)[0].value
    offered = ("rank_seeds", "keep_order", "exact_evaluation")
    assert [name for name in offered if found[name]["state"] == "applied"] == applied


def test_a_name_that_is_no_patch():
    error = attempt(lambda: None, 1, enable="rank_seed")[0].error
    assert "LIGHTNING_DDP_PATCHES_ENABLE names no patch called 'rank_seed'. The valid names are: " in error


def test_a_name_may_have_hyphens():
    states = launch(lambda: lightning_ddp_patches.status()["lightning"][0]["patches"], 1, skip=" Set-Epoch")[0].value
    assert states["set_epoch"]["state"] == "switched off"
