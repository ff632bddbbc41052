"""Delimited text, as people save it.

1. `detect` reads the head of a file and gives its `FileLayout`: the dialect, the header, and where the rows start.
2. Each task has a block of a file, which `block_reader` reads in *segments*: a few megabytes of whole records.
3. `segment` splits one into columns, with pyarrow or a compiled kernel: numbers as arrays, and the rest as text cells.
   `like_columns` judges those in groups, and `convert` turns them into values of the type that they suggest. The task
   stages the values, and counts the kinds of cell that it met in a `census`.
4. `infer` decides each column's type from the counts of all tasks, and `stages` reads again what was guessed wrong.
"""
