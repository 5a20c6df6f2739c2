"""For train.py: recipes, FSDP2, checkpoints, logs and the dry run."""
