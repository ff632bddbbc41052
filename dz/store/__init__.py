"""The format of a store: shards, the manifest, and reading rows back."""
