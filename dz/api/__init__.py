"""What users hold: sources, `Pipeline`, `Store` and `Dataset`."""
