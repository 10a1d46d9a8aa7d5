"""A run says what was changed in it, and an audit what would be.

CHANGED_JOBS=first:last picks the seeds of the generated jobs, as in `CHANGED_JOBS=0:200`.
"""

import io
import logging
import os

import pytest
import torch
from harness import programs, stalls
from harness.generated import generate
from harness.jobs import SAMPLES, Custom, Job, Stream, features, rank
from harness.monitored import Monitored
from harness.program import checkpoint, train, weights
from harness.ranks import attempt, errors, launch, unwrapped
from harness.releases import LIGHTNING
from harness.verdicts import Sound, log_to, observe
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from lightning_ddp_patches import __version__
from lightning_ddp_patches.fit.changes import Changes

FIRST, LAST = map(int, os.environ.get("CHANGED_JOBS", "0:6").split(":"))


@pytest.mark.parametrize("enable", ["", "full_engine"])
def test_a_healthy_fit_says_two_short_lines(enable):
    outcome = observe(Sound, "on", enable=enable)
    assert [line for line in outcome.logged.splitlines() if "lightning_ddp_patches" in line] == [
        f"lightning_ddp_patches: version {__version__} is active",
        f"lightning_ddp_patches: version {__version__} changed nothing in this fit",
    ]
    assert outcome.run["changes"] == []


@pytest.mark.parametrize(("logger", "lines"), [("", 0), ("lightning_ddp_patches", 4)])
def test_only_our_own_loggers_level_gives_a_line_for_each_backward(logger, lines):
    def run():
        logged = io.StringIO()
        logging.getLogger("lightning_ddp_patches").addHandler(logging.StreamHandler(logged))
        logging.getLogger(logger).setLevel(logging.DEBUG)
        Job().run()
        return logged.getvalue().count("has ended")

    assert launch(run)[0].value == lines


def test_the_summary_has_advice_on_shared_noise_and_on_samples_that_count_twice():
    class Advised(Sound):
        def on_train_start(self):
            torch.manual_seed(0)

        def val_dataloader(self):
            return DataLoader(SAMPLES[:3])

    outcome = observe(Advised, "on")
    noise, padding = sorted(unwrapped(outcome.logged).split("Advice: ")[1:], key=lambda line: "rank_seeds" not in line)
    assert "LIGHTNING_DDP_PATCHES_ENABLE=rank_seeds" in noise
    assert "LIGHTNING_DDP_PATCHES_ENABLE=exact_evaluation" in padding
    assert max(map(len, outcome.logged.partition("in this fit")[2].splitlines())) <= 110


def test_a_monitored_value_is_named_with_its_range_and_count():
    class Stepwise(Monitored):
        def validation_step(self, batch, index):
            pass

        def training_step(self, ids, index):
            self.log("value", torch.tensor(float(self.values[rank()][self.current_epoch])), prog_bar=True)
            return super().training_step(ids, index)

    outcome = observe(Stepwise, "on")
    what = "value ranged from 2 to 5 over the ranks in epoch 1. On stock each rank decides on its own value"
    what += ". Noting followed 3.5"
    assert outcome.run["changes"] == [{"patch": "monitored_values", "what": f"{what} (the first of 2 times)"}]
    assert unwrapped(outcome.logged).count(f"first change by monitored_values: {what}") == 1
    assert unwrapped(outcome.logged).endswith(f"changed this fit: monitored_values: {what} (the first of 2 times).")


class UnusedOnRankOne(Job):
    epochs, fails_in = 2, None

    def make_trainer(self):
        return super().make_trainer(ddp={"find_unused_parameters": False})

    def training_step(self, ids, index):
        if self.global_step == self.fails_in:
            raise ZeroDivisionError
        return self.net[0](features(ids)).mean() if (rank(), index) == (1, 1) else self.loss(ids)


@pytest.mark.skipif(LIGHTNING < (1, 1), reason="it always looks for unused parameters")
@pytest.mark.parametrize(("fails_in", "times"), [(None, " (the first of 2 times)"), (5, "")])
def test_another_ranks_change_reaches_rank_zero_also_before_an_exception(fails_in, times):
    outcome = observe(type("Variant", (UnusedOnRankOne,), {"fails_in": fails_in}), "on")
    what = (
        "net.2.weight and 1 more got no gradient on rank 1 in batch 1 of epoch 0. Stock would have crashed. "
        "A rank that lacks a gradient counts as zero"
    )
    assert f"first change by rebuild_buckets: {what}" in unwrapped(outcome.logged)
    assert unwrapped(outcome.logged).endswith(f"changed this fit: rebuild_buckets: {what}{times}.")


def test_the_record_does_not_grow():
    changes = Changes()
    for step in range(1000):
        changes.note("logged_values", f"key {step} was reduced", kind=str(step))
    assert len(changes.entries) == 6
    assert sum(each.times for each in changes.entries.values()) == 1000


def assert_stocks_if_nothing_changed(function):
    """Returns whether it said so."""

    def with_its_log():
        logged = io.StringIO()
        log_to(logged)
        return function(), "changed nothing" in logged.getvalue()

    patched = launch(with_its_log)
    if patched[0].value[1]:
        stock = attempt(function, mode="off", group_timeout=10)
        assert not errors(stock).strip()
        assert [each.value[0] for each in patched] == [each.value for each in stock]
    return patched[0].value[1]


def bits_of(program):
    return lambda: {name: each.tolist() for name, each in weights(train(program)).items()}


@pytest.mark.parametrize(
    ("name", "is_healthy"),
    [
        ("Healthy", True),
        ("Accumulating", True),
        ("Unfreezing", False),
        ("BareBackward", False),
        ("ConstantLoss", False),
    ],
)
def test_the_claim_on_known_programs(name, is_healthy):
    assert assert_stocks_if_nothing_changed(bits_of(getattr(programs, name))) == is_healthy


@pytest.mark.parametrize("seed", range(FIRST, LAST))
@pytest.mark.slow
def test_a_generated_program_that_changed_nothing_has_stocks_bits(seed):
    program = generate(seed, 2)
    if program.plain:
        pytest.skip("patch_ddp keeps no record")
    assert_stocks_if_nothing_changed(bits_of(program))


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="the jobs use later hooks")
@pytest.mark.parametrize("seed", range(FIRST, LAST))
@pytest.mark.slow
def test_a_generated_job_that_changed_nothing_has_stocks_results(seed):
    assert_stocks_if_nothing_changed(lambda: stalls.outcome(seed, "saved", lambda: False, mostly_healthy=True))


def test_the_audit_foresees_keys_that_stock_mixes_up():
    class ByClass(Job):
        def val_dataloader(self):
            return DataLoader([0, 1, 1, 0])

        def validation_step(self, label, index):
            self.log(f"class{int(label)}", 10.0 + 10.0 * label[0], sync_dist=True)

    outcome = observe(ByClass)
    (change,) = outcome.run["would_change"]
    assert change["patch"] == "logged_values"
    assert "which stock mixes up: class0, class1" in change["what"]
    assert "found nothing" not in outcome.printed
    assert f"on would change this job. logged_values: {change['what']}" in outcome.printed
    assert [each["patch"] for each in observe(ByClass, "on").run["changes"]][:1] == ["logged_values"]


def test_the_audit_names_a_sampler_that_stock_refuses_and_does_not_check_one_that_it_scrambles():
    class Ordered(Job):
        def run(self):
            try:
                super().run()
            except Exception as error:
                raise RuntimeError("refused") from error

        def train_dataloader(self):
            return DataLoader(SAMPLES, 2, sampler=Custom(lambda: SAMPLES[::-1]))

    verdict = observe(Ordered).run
    if LIGHTNING < (1, 7):
        assert [each["patch"] for each in verdict["would_change"]] == ["samplers"]
    else:
        assert "samplers" in verdict["not_checked"]["would-change"]


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="it does not build a batch sampler again in training")
def test_the_audit_does_not_pass_a_loader_that_stock_cannot_build_again():
    class ByLength(BatchSampler):
        def __init__(self, sampler, batch_size, drop_last=False):
            super().__init__(sampler, batch_size, drop_last)
            if not hasattr(sampler, "data_source"):
                raise RuntimeError("it has no data_source")

    class Grouped(Job):
        def train_dataloader(self):
            return DataLoader(SAMPLES, batch_sampler=ByLength(SequentialSampler(SAMPLES), 2))

    outcome = observe(Grouped)
    assert "data_source" in outcome.raised
    assert "It is not known whether LIGHTNING_DDP_PATCHES=on would change or repair this job" in outcome.printed
    assert "samplers" in outcome.run["not_checked"]["would-change"]
    (change,) = observe(Grouped, "on").run["changes"]
    assert change["what"].startswith("in training, ByLength would have been dropped, refused or repeated")


@pytest.mark.skipif(LIGHTNING < (1, 1), reason="it always looks for unused parameters")
def test_the_audit_names_the_patch_for_an_error_of_stocks():
    class Unused(UnusedOnRankOne):
        def training_step(self, ids, index):
            return self.net[0](features(ids)).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)  # or the audit would end at weights that differ

    outcome = observe(Unused)
    assert "rebuild_buckets: it repairs the error that ended this run" in outcome.printed
    assert "samplers" in outcome.run["not_checked"]["would-change"]


def test_an_audit_of_no_steps_has_checked_no_weights():
    class Skips(Job):
        def on_train_batch_start(self, *_):
            return -1

    outcome = observe(Skips)
    assert "weights-differ" in outcome.run["not_checked"]
    assert "weights-differ" not in outcome.run["checked"]


def test_the_verdict_leads_with_what_is_wrong():
    class Both(Job):
        epochs = 2

        def val_dataloader(self):
            return DataLoader(SAMPLES[:3])

        def validation_step(self, ids, index):
            pass

        def train_dataloader(self):
            return DataLoader(Stream([3, 9, 4] if self.current_epoch == 0 else []))

        def options(self):
            return {"num_sanity_val_steps": -1}

    outcome = observe(Both)
    severities = [(each["code"], each["severity"]) for each in outcome.report["findings"]]
    assert severities == [("same-batches", "wrong"), ("padded-evaluation", "advice")]
    assert "audit found 1 problem" in outcome.printed
    assert outcome.printed.index("Wrong: same-batches") < outcome.printed.index("Advice: padded-evaluation")


def test_a_checkpoint_that_hides_no_trainable_parameter_is_no_change():
    class Prompted(Sound):
        def make_net(self):
            return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1).requires_grad_(False))

        def options(self):
            return {**super().options(), "ddp": {"find_unused_parameters": True}}

        def loss(self, ids):
            return checkpoint(self.net[1], self.net[0](features(ids))).pow(2).mean()

    assert observe(Prompted, "on").run["changes"] == []
