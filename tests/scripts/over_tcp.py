"""One rank of a job that meets through MASTER_ADDR. It needs repairs of each kind, and prints how they came out."""

import json
import os
import socket
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch.distributed as dist
from harness import device_cases, programs
from harness.program import mismatch, naive, train, weights

dist.init_process_group("gloo")
with socket.socket() as other:
    other_port = other.connect_ex(("192.0.2.1", 29501)) if sys.argv[1:] == ["firewall"] else 0
faulty = (programs.Unused, programs.NoneOnOneRank, programs.BareBackward)
wrong = [mismatch(naive(program), weights(train(program))) for program in faulty]
job = device_cases.Logging()
job.run()
result = {"wrong": wrong, "mean": round(job.notes["metrics"]["mean"], 4), "other port": os.strerror(other_port)}
Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(result))
dist.barrier()
