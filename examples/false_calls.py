"""How often does an agent call a tool on speech that asks it for nothing?"""

import json as jsonlib
from pathlib import Path

from examples import steps
from generate import fuse
from model import load
from support.formats.config import InputError, cli, replacing


def main(model: Path, corpora: tuple[Path, ...], /, json: Path | None = None) -> None:
    """Play each clip to a model, with the tools that it was saved with, and count its calls.

    Args:
        model: A saved model's folder.
        corpora: Speech that is no request. It needs no transcripts.
        json: Where each corpus's rate goes, with its 95% interval.
    """
    steps.check_clips(corpora)
    agent = fuse(load(model))
    if not (corpora and agent.config.get("tools")):
        raise InputError("give a model that was trained with `tools` in its recipe, and at least one corpus")
    rates = {str(corpus): steps.calls_on(agent, steps.clips_of(corpus)) for corpus in corpora}
    for corpus, rate in rates.items():
        print(f"{corpus}: a tool is called on {steps.percent(rate)}")
    if json:
        with replacing(json) as scratch:
            scratch.write_text(jsonlib.dumps(rates, indent=1))


if __name__ == "__main__":
    cli(main)
