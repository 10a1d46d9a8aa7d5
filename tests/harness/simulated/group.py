"""A process group that is as strict and as asynchronous as NCCL's. gloo carries its data."""

import torch
import torch.distributed as dist

from . import timeline
from .memory import NAME, as_host, is_on_device

_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


class Work(dist.Work):
    def __init__(self, gloo_work, results, inputs=()):
        super().__init__()
        self._results = results
        self._collective = timeline.Collective(gloo_work, [*results, *inputs])

    def wait(self, timeout=None):
        """The stream waits, and the host goes on."""
        self._collective.wait()
        return True

    def is_completed(self):
        return self._collective.is_ready()

    def get_future(self):
        """This counts as `wait`, because torch's reducer waits for the future in C++, out of our sight."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._results)
        return future


class LikeNccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._issued = 0

    def allreduce(self, tensors, opts=None):
        options = dist.AllreduceOptions()
        if opts is not None:
            options.reduceOp = opts.reduceOp
        if any(options.reduceOp == each for each in _BITWISE):
            _refuse("NCCL has no bitwise reduction")
        return self._issue(self._gloo.allreduce(_accept(tensors), options), tensors)

    def broadcast(self, tensors, opts):
        if torch.is_tensor(tensors):  # the short form, with one tensor and the root's rank
            tensors, root = [tensors], opts
        else:
            root = opts.rootRank
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._issue(self._gloo.broadcast(_accept(tensors), options), tensors)

    def allgather(self, outputs, inputs, opts=None):
        return self._issue(self._gloo.allgather([_accept(outputs[0])], _accept(inputs)), outputs[0], inputs)

    def barrier(self, opts=None):
        """The one collective that holds the host up."""
        work = self._issue(self._gloo.barrier(), [])
        work.wait()
        timeline.synchronize()
        return work

    def _issue(self, gloo_work, results, inputs=()):
        self._issued += 1
        return Work(gloo_work, results, inputs)

    # What torch asks of a group, besides its collectives.

    def getBackendName(self):
        return NAME

    @property
    def _device_types(self):
        return [torch.device(NAME)]

    def _get_sequence_number_for_group(self):
        return self._issued

    def _set_sequence_number_for_group(self):
        pass


def _accept(tensors):
    """The tensors as gloo takes them, if NCCL would take them."""
    for tensor in tensors:
        if tensor.is_sparse:
            _refuse("Tensors must be dense")
        if not is_on_device(tensor):
            _refuse("Tensors must be on the device")
        if not tensor.is_contiguous():
            _refuse("Tensors must be contiguous")
    timeline.use(tensors)
    return [as_host(tensor) for tensor in tensors]


def _refuse(reason):
    timeline.log.refusals.append(f"{timeline.calling_line()}: {reason}")
    raise RuntimeError(reason)
