"""`nanovoice NAME ...` runs one of the scripts, wherever nanovoice is installed."""

import runpy
import sys
from pathlib import Path

COMMANDS = {
    "quickstart": "examples.quickstart",
    "listener": "examples.listener",
    "declines": "examples.declines",
    "false_calls": "examples.false_calls",
    "ablation": "examples.ablation",
    "align": "align",
    "train": "train",
    "generate": "generate",
    "eval": "eval",
    "data": "data",
    "synth": "synth",
    "serve": "serve",
    "store": "model",
    "bench": "bench",
    "voila_quickstart": "examples.voila_quickstart",
    "encode": "voila.encode",
    "speaker": "voila.speaker",
    "speak": "voila.speak",
    "voila_eval": "voila.eval",
    "train_codec": "voila.train_codec",
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: nanovoice {{{','.join(COMMANDS)}}} ... (each has --help)")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    # The files import one another by their bare names, as they do in a checkout.
    sys.path.insert(0, str(Path(__file__).parent))
    del sys.argv[0]
    runpy.run_module(COMMANDS[sys.argv[0]], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
