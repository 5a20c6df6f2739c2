"""For synth.py: voices, spoken forms, checks and augmentation."""
