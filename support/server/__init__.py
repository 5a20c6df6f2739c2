"""For serve.py: the protocol, the history, the engine, the guard and the page."""
