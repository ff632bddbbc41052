"""Fuzzing of dz's own parsers. `harness` says how to add a target."""
