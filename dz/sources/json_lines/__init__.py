"""JSON Lines: one object on each line.

1. `lines` cuts files into chunks of whole lines, and decodes a single line.
2. `value_types` keeps what each key has held so far, which gives the Arrow type of a row.
3. `parser` gives that type to pyarrow, which refuses whatever it does not foresee. Only then does Python look at lines.
4. `source` starts from the types of the first lines, and reads the input again if later lines change them.
"""
