"""Gradients, uneven shards and logging, with each backward on another thread than its caller's, as on CUDA."""

import threading

import pytest
import torch
import wrapt
from harness import device_cases, foreign_thread, programs
from harness.program import checkpoint
from harness.ranks import launch
from harness.releases import TORCH
from harness.stock_faults import REPAIRED, after_steady_steps

pytestmark = pytest.mark.skipif(TORCH >= (2, 13), reason="the simulated device has autograd's own thread")


def on_a_foreign_thread(function, count):
    def main():
        foreign_thread.install()
        return function()

    return launch(main, count, group_timeout=30)


@pytest.mark.parametrize("names", device_cases.in_groups([*device_cases.SOUND_PROGRAMS, *REPAIRED]))
@pytest.mark.slow
def test_gradients(names):
    device_cases.assert_programs_right({name: getattr(programs, name) for name in names}, on_a_foreign_thread)


@pytest.mark.slow
def test_gradients_as_a_surprise_after_steady_steps():
    surprises = {name: after_steady_steps(getattr(programs, name)) for name in device_cases.SURPRISES}
    device_cases.assert_programs_right(surprises, on_a_foreign_thread)


def test_uneven_shards():
    device_cases.assert_uneven_shards_right(on_a_foreign_thread)


def test_logged_values():
    device_cases.assert_logged_values_right(on_a_foreign_thread)


def test_the_harness_uses_one_foreign_thread_even_under_another_proxy():
    def threads():
        variable, seen = torch.autograd.Variable, []
        variable._execution_engine = wrapt.ObjectProxy(variable._execution_engine)

        def note(*_):
            seen.append(threading.get_ident())

        def fail(_):
            raise ValueError("from backward")

        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(note)
        weight.register_hook(lambda _: variable._execution_engine.queue_callback(note))
        weight.sum().backward()
        checkpoint(weight.mul, torch.ones(1)).sum().backward()
        weight.register_hook(fail)
        with pytest.raises(ValueError, match="from backward"):
            weight.sum().backward()
        return threading.get_ident(), seen

    caller, seen = on_a_foreign_thread(threads, 1)[0].value
    assert seen == [seen[0]] * 5
    assert seen[0] != caller
