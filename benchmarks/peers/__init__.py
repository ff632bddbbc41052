"""dz beside what people would use instead. `python -m benchmarks.peers` runs it.

Each `with_*` module drives one tool. It imports the tool at the top, and may offer:

- `start()`: a context manager for whatever has to be running, such as a cluster.
- `build(source, out)`: from a CSV to standardized, one-hot float32 rows, or from a `.npy` to the tool's own format.
- `first_rows(out)`: the row count and the first rows of a build, where they are in the source's order.
- `prepare(source, out)`: what `batches` reads, if that is not what `build` wrote.
- `batches(out, size)`: one shuffled epoch of `(x, y)` NumPy batches.
"""
