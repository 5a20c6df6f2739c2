"""`nanovoice train ...` is `python train.py ...`, wherever nanovoice is installed."""

import runpy
import sys
from pathlib import Path

COMMANDS = ["quickstart", "ablation", "align", "train", "generate", "eval", "data", "synth", "serve", "store", "bench"]
COMMANDS += ["voila_quickstart", "encode", "speaker", "speak", "voila_eval", "train_codec"]


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: nanovoice {{{','.join(COMMANDS)}}} ... (each has --help)")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    # The modules are flat, and import one another by their bare names, as they do in a checkout.
    folder = Path(__file__).parent
    sys.path.insert(0, str(folder))
    del sys.argv[0]
    runpy.run_path(str(folder / f"{sys.argv[0]}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
