"""The executor, which runs a plan, and its stages."""
