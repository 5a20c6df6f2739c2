"""What bench.py runs: each file times one part beside its peers."""
