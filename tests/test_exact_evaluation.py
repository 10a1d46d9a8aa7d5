"""What `exact_evaluation` does about gathers, which its uneven shares would break."""

import pytest
import torch
import torch.distributed as dist
from harness.jobs import Job, failure, run
from harness.releases import LIGHTNING
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(LIGHTNING < (1, 4), reason="it logs no metric of torchmetrics by its state")


class Evaluates(Job):
    samples, batch_size, epochs = 5, 1, 2

    def val_dataloader(self):
        return DataLoader(range(self.samples), self.batch_size)


def list_metric(reduction):
    import torchmetrics

    class SumOfSquares(torchmetrics.Metric):
        full_state_update = False

        def __init__(self):
            super().__init__()
            self.add_state("values", [], reduction)
            self.add_state("count", torch.tensor(0), "sum")

        def update(self, values):
            self.values.append(values.view(-1, 1))
            self.count += len(values)

        def compute(self):
            return (self.values if torch.is_tensor(self.values) else torch.cat(self.values)).pow(2).sum() / self.count

    return SumOfSquares()


@pytest.mark.parametrize("reduction", [None, "cat"])
@pytest.mark.parametrize(("samples", "ranks", "right"), [(5, 2, 6), (2, 3, 0.5)])
def test_a_metric_whose_state_is_a_list(reduction, samples, ranks, right):
    class Scores(Evaluates):
        def __init__(self):
            super().__init__()
            self.samples, self.score = samples, list_metric(reduction)

        def validation_step(self, ids, index):
            self.score.update(ids)

        def on_validation_epoch_end(self):
            self.notes["scores"].append(float(self.score.compute()))
            self.score.reset()

    assert [each["scores"] for each in run(Scores, ranks, enable="exact_evaluation")] == [[right] * 2] * ranks


def test_a_gather_in_the_step_gets_an_error():
    class Gathers(Evaluates):
        def validation_step(self, ids, index):
            self.all_gather(ids)

    said = failure(Gathers, enable="exact_evaluation")
    assert "rank 0 has a collective in a step for which another rank has no batch" in said


class GathersAtTheEnd(Evaluates):
    def on_validation_epoch_start(self):
        self.kept = []

    def validation_step(self, ids, index):
        self.kept.append(ids)

    def on_validation_epoch_end(self):
        self.all_gather(torch.cat(self.kept))


def test_so_does_one_of_all_outputs():
    assert "tensor of shape [3] where another rank has [2]" in failure(GathersAtTheEnd, enable="exact_evaluation")


def test_the_remedy_works():
    class Remedied(GathersAtTheEnd):
        def on_validation_epoch_end(self):
            parts = [None, None]
            dist.all_gather_object(parts, torch.cat(self.kept).tolist())
            self.notes["all"] = sorted(parts[0] + parts[1])

    assert [each["all"] for each in run(Remedied, enable="exact_evaluation")] == [[0, 1, 2, 3, 4]] * 2
