"""`ParameterReport`, and the warning that names unused parameters."""

import contextlib
import io
import pickle

import pytest
import pytorch_lightning as pl
import torch
from harness import programs
from harness.program import build, fit, module_for, sgd, train, weights
from harness.ranks import launch
from harness.releases import quiet

from lightning_ddp_patches import ParameterReport


def test_unused_parameters_are_named_once_where_stock_would_raise():
    first, second = launch(lambda: weights(fit(programs.Unused, max_epochs=2)))
    (message,) = first.said("no gradient")
    assert "program.middle.0.weight, program.middle.0.bias, program.middle.2.weight, program.middle.2.bias." in message
    assert not second.said("no gradient")


@pytest.mark.parametrize(
    "program", [programs.LayerDrop, type("Tolerated", (programs.Unused,), {"ddp": programs.FIND_UNUSED})]
)
def test_but_not_if_some_rank_uses_them_or_stock_allows_it(program):
    assert not launch(lambda: weights(train(program)), program.ranks)[0].said("no gradient")


class Reported(programs.Program):
    ddp = programs.STRICT

    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(1, 1)

    def optimizers(self):
        return [sgd(self.stem, self.middle, self.spare)]

    def loss(self, x, run):
        self.stem[0].bias.data += run.rank
        hidden = self.stem(x)
        return self.head(self.middle(hidden) if run.index == run.rank else hidden).pow(2).mean()


def test_the_parameter_report():
    def report():
        callback, printed = ParameterReport(), io.StringIO()
        with contextlib.redirect_stdout(printed):
            fit(Reported, callbacks=[callback])
        return {row.pop("name"): row for row in callback.rows}, printed.getvalue()

    first, second = launch(report)
    rows, printed = first.value
    columns = ("optimizers", "steps_with_gradient", "moved", "ranks_agree")
    assert {
        name: [rows[f"program.{name}"][key] for key in columns]
        for name in ("stem.0.bias", "middle.0.bias", "head.0.bias", "spare.bias")
    } == {
        "stem.0.bias": [["0:SGD"], 5, True, False],
        "middle.0.bias": [["0:SGD"], 2, True, True],
        "head.0.bias": [[], 5, False, True],
        "spare.bias": [["0:SGD"], 0, False, True],
    }
    assert ["program.stem.0", "0:SGD", "5", "of", "5", "yes", "partly"] in [
        line.split() for line in printed.splitlines()
    ]
    headline = printed.splitlines()[0]
    for fault in ("differ between the ranks (program.stem.0.bias", "in no optimizer", "never got a gradient"):
        assert fault in headline
    assert second.value[1] == ""
    assert not first.said("no gradient")


def test_the_report_on_one_device():
    def report():
        module, callback = module_for(build(programs.Unused)), ParameterReport()
        type(module).training_step = lambda self, _, index: self.program.loss(torch.ones(1, 16), None)
        pl.Trainer(max_epochs=1, callbacks=[callback], **quiet()).fit(module)
        return {(row["steps_with_gradient"], row["moved"], row["ranks_agree"]) for row in callback.rows}

    assert launch(report, 1)[0].value == {(5, True, None), (0, False, None)}


def test_the_rows_come_back_from_spawned_ranks():
    callback = ParameterReport()
    launch(lambda: weights(fit(programs.Healthy, callbacks=[pickle.loads(pickle.dumps(callback))])))
    assert [row["steps_with_gradient"] for row in callback.rows] == [5] * 12
