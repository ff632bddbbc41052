"""Delimited text, as people save it.

`detect` reads the head of a file. `records` cuts the rest into whole records, `parse` splits those into cells, and
`convert` types the cells and keeps `evidence`, from which `settle` decides each column's type over the whole input.
`source` runs the rounds.
"""
