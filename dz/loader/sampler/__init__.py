"""The first stage: which rows make which batch. It is arithmetic on a seed, with no I/O."""
