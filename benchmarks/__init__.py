"""Measurements that are too slow or too noisy for the tests. docs/results.md gives their commands."""
