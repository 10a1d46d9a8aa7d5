"""Makes the simulated device and its group known to torch and Lightning. It cannot be undone, so only a rank may."""

import contextlib

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from . import operators, pinning, timeline
from .group import LikeNccl
from .memory import NAME, is_on_device


class DeviceModule(backend_registration._DummyBackendModule):
    """`torch.simulated`, as `torch.cuda` is for a GPU. It has one stream, and so no `current_stream`."""

    Event = timeline.Event
    synchronize = staticmethod(timeline.synchronize)

    def device(self, device):
        return contextlib.nullcontext()

    def set_device(self, device):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    # The CPU's kernels draw the device's random numbers, and whoever saves this state saves the CPU's too.

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


class Stream(torch.Stream):
    def synchronize(self):
        timeline.synchronize()


def set_up():
    """Returns the device. Autograd starts its threads once, so this must come before a process's first backward."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, DeviceModule())
    operators.register()
    pinning.register()
    dist.Backend.register_backend(NAME, LikeNccl, devices=[NAME])
    # torch's own would go through C++, past the log.
    torch.accelerator.synchronize = timeline.synchronize
    torch.accelerator.current_stream = lambda device=None: Stream(NAME)
    _copy_through_operators()
    return torch.device(NAME, 0)


def _copy_through_operators():
    """Copying and pickling would ask the device for a bare storage, which only C++ could allocate."""
    deepcopy, reduce = torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__
    torch.Tensor.__deepcopy__ = lambda self, memo: self.clone() if is_on_device(self) else deepcopy(self, memo)
    torch.Tensor.__reduce_ex__ = lambda self, protocol: reduce(self.cpu() if is_on_device(self) else self, protocol)


def trainer_arguments(package, strategy, ddp):
    """For a Trainer on the device. `strategy` is a class, and `ddp` holds its arguments."""

    class Accelerator(package.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Strategy(strategy):
        def determine_ddp_device_ids(self):
            return None  # with any, Lightning asks CUDA for a stream

    devices = [torch.device(NAME, 0)] * dist.get_world_size()
    return dict(accelerator=Accelerator(), devices=len(devices), strategy=Strategy(parallel_devices=devices, **ddp))
