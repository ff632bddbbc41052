"""`python -m dz` is the `dz` command."""

from dz.cli import main

if __name__ == "__main__":
    main(prog_name="dz")
