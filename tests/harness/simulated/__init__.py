"""An accelerator made of host memory, and a process group that behaves as NCCL's. It needs torch 2.13.

`launch(function, backend="simulated")` sets both up inside each rank. There `ranks.device()` is the device, `batch`
and `rank_trainer` use it, and `timeline.log` holds what the detectors saw.

Real: autograd's thread for the device, torch's reducer, and the errors for mixing devices.
Absent: side streams, an allocator, sparse tensors, autocast and DDP's `device_ids`.
Unseen: a GPU blocks the host in a non-blocking copy to memory that is not pinned, and this device does not.
"""
