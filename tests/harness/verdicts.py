"""Runs a job, and returns all that the package said of it."""

import contextlib
import io
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

from .jobs import rank
from .ranks import launch, switch


class Outcome(NamedTuple):
    printed: str
    report: dict
    raised: str
    logged: str
    notes: dict
    warnings: list

    @property
    def codes(self):
        return [each["code"] for each in self.report["findings"]]

    @property
    def run(self):
        return self.report["runs"][-1]

    def finding(self, code):
        return " ".join(self.report["findings"][self.codes.index(code)].values())


def log_to(stream):
    """In a rank. Lightning's logger has had several names, and does not always pass records on."""
    for name in ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_ddp_patches"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.StreamHandler(stream)], False
        logger.setLevel(logging.INFO)


def observe(job_class, mode="audit", count=2, skip="", enable="", all_raise=True):
    """What rank 0 printed, wrote, raised, logged and warned of. The others must say nothing."""

    def watch():
        os.environ["LIGHTNING_DDP_PATCHES_REPORT"] = " new folder/report.json "
        switch(mode, skip, enable)
        printed, logged, raised, job = io.StringIO(), io.StringIO(), "", job_class()
        log_to(logged)
        with contextlib.redirect_stderr(printed):
            try:
                job.run()
            except (RuntimeError, ZeroDivisionError) as error:
                raised = str(error)
        report = None if rank() else json.loads(Path("new folder/report.json").read_text())
        return printed.getvalue(), report, raised, logged.getvalue(), {**job.notes, "weights": job.weights()}

    first, *others = launch(watch, count)
    for each in others:
        assert "lightning_ddp_patches" not in each.value[0] + each.value[3]
        assert not each.said("lightning_ddp_patches: ")
        assert each.value[2] == first.value[2] or not all_raise
    return Outcome(*first.value, first.said("lightning_ddp_patches: "))
