"""The page of `dz info --html`: what a sample of a store holds, as charts."""
