"""Loops that Numba compiles. They have a folder of their own, since a change to any file in it compiles them again."""
