"""Column types, tables, `Rows`, hashing and the parsing of values: what every other package stands on."""
