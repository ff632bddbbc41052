"""Steps as users declare them, and the ops that they compile to. Nothing here does I/O."""
