"""The results of a run, for people and for DVC. No torch."""
