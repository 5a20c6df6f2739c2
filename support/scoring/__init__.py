"""For eval.py: questions, backends, scorers and saved predictions."""
