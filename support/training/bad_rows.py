"""One bad row in millions should not stop a run. A few are skipped, and listed in the run's bad_rows.txt.

Each data shard notes the rows that it skipped as part of its position, which a checkpoint keeps. So the count at
any step is the same however the shards are dealt out, and however often the run was resumed.
"""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from data import Batch, Mixture
from support.formats.config import InputError, replacing
from support.formats.loader import too_many
from support.training.parallel import Cluster


@dataclass
class BadRows:
    mixture: Mixture
    cluster: Cluster
    out: Path
    notes: int = 0  # in all the shards. Two shards may note the same row, in different epochs.
    listed: dict[tuple[int, int], str] = field(default_factory=dict)

    def check(self, batch: Batch) -> InputError | None:
        """Log what any student has skipped, and return the reason not to train on this batch, if there is one."""
        ours = [note for shard in batch.shards.values() for note in shard["bad_rows"]]
        notes = int(self.cluster.sum(len(ours)))
        if notes == self.notes:
            return batch.error
        self.notes = notes
        everyones = sorted(note for part in self.cluster.gather(ours) for note in part)
        new = {(source, row): cause for source, row, cause in everyones if (source, row) not in self.listed}
        self.listed |= new
        if self.cluster.rank == 0 and new:
            tqdm.write("\n".join(f"bad row: {cause}" for cause in new.values()), sys.stderr)
            with replacing(self.out / "bad_rows.txt") as scratch:
                scratch.write_text("".join(f"{self.listed[row]}\n" for row in sorted(self.listed)), "utf-8")
        return batch.error or too_many(self.listed, self.mixture)
