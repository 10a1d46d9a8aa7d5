"""Each class has its own key, and neighbouring ranks come to the classes in different orders."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..job import Job, Notes, expect


class KeyForEachClass(Job):
    def labels_and_values(self) -> list[tuple[int, float]]:
        labels = [(rank + turn) % 2 for turn in range(2) for rank in range(self.layout.size)]
        return [(label, 10.0 * label + number) for number, label in enumerate(labels)]

    def val_dataloader(self) -> Any:
        return DataLoader(self.labels_and_values())

    def validation_step(self, batch: Any, index: int) -> None:
        label, value = batch
        self.log(f"class{int(label)}", value.float().mean(), sync_dist=True)

    def check(self, notes: Notes) -> None:
        for wanted in range(2):
            values = [value for label, value in self.labels_and_values() if label == wanted]
            for of_rank in notes:
                expect(f"class {wanted}'s mean", of_rank["metrics"][f"class{wanted}"], sum(values) / len(values), 1e-3)
        super().check(notes)
