"""For eval.py: questions, scorers, intervals and saved predictions."""
