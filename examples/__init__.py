"""Whole runs, from data to scores. Nothing outside this folder and benchmarks/ imports them."""
