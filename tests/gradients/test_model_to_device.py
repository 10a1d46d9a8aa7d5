import pytest
from harness.placement import measure_loader
from harness.ranks import attempt, launch
from harness.releases import LIGHTNING

pytestmark = pytest.mark.skipif(not (1, 5) <= LIGHTNING < (1, 8), reason="outside the patch's gate")


@pytest.mark.parametrize(
    ("strategy", "device"), [("Plain", "meta"), ("DeepSpeedLike", "cpu"), ("MyFullySharded", "cpu")]
)
def test_the_length_is_reduced_on_the_root_device(strategy, device):
    assert "must be CUDA" in attempt(lambda: measure_loader(strategy), skip="model_to_device")[0].error
    assert [rank.value for rank in launch(lambda: measure_loader(strategy))] == [[5, device]] * 2


@pytest.mark.skipif(LIGHTNING < (1, 6), reason="estimated_stepping_batches came in 1.6")
def test_estimated_stepping_batches_in_configure_optimizers():
    def measure():
        return measure_loader(hook="configure_optimizers")

    if LIGHTNING < (1, 6, 4):
        assert "must be CUDA" in attempt(measure, skip="model_to_device")[0].error
    # `uneven_inputs` would compare the lengths on the root device, and no group reduces on `meta`.
    assert [rank.value for rank in launch(measure, skip="uneven_inputs")] == [[5, "meta"]] * 2
