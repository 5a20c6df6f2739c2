"""For serve.py: the protocol, the history, the engine and the page."""
