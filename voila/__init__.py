"""The second paper: Voila (arXiv 2505.02707), a model that hears and speaks codec codes."""
