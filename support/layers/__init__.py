"""For model.py: fast attention, experts, vision, config.json and the hardware."""
