"""Split a NeMo manifest by speaker: python examples/an4.py MANIFEST OUT writes OUT/train.jsonl and OUT/test.jsonl.

A score means little unless the test's speakers were never heard in training. Ten are kept out, drawn at random.
"""

import argparse
import json
import random
import sys
from pathlib import Path


def speaker(row: dict) -> str:
    """AN4 names a clip an251-fash-b, with its speaker in the middle."""
    return row.get("speaker") or Path(row["audio_filepath"]).stem.split("-")[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("out", type=Path)
    flags = parser.parse_args()
    try:
        lines = flags.manifest.read_text("utf-8-sig").splitlines()
        rows = [json.loads(line) for line in lines if line.strip()]
        kept_out = random.Random(0).sample(sorted({speaker(row) for row in rows}), 10)
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"error: {flags.manifest} must be a NeMo manifest with more than ten speakers: {error}")
    flags.out.mkdir(parents=True, exist_ok=True)
    for name in ("train", "test"):
        with (flags.out / f"{name}.jsonl").open("w") as file:
            for row in rows:
                if (speaker(row) in kept_out) == (name == "test"):
                    path = (flags.manifest.parent / row["audio_filepath"]).resolve()
                    print(json.dumps(row | {"audio_filepath": str(path)}), file=file)


if __name__ == "__main__":
    main()
