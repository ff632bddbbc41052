"""One module or folder for each format. `base` is what they have in common."""
