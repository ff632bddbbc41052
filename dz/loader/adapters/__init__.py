"""One thin module for each framework, imported only when its adapter is asked for."""
