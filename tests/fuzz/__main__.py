"""Fuzz dz's parsers, with Numba's bounds checks on. Exits with 1 if there is a find."""

import argparse
import os
import secrets
import sys

from tests.fuzz.harness import find_targets, fuzz


def main():
    targets = find_targets()
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="for all targets together (default: 15)")
    parser.add_argument("--target", action="append", choices=targets, help="may be repeated (default: all)")
    parser.add_argument("--seed", type=int, default=secrets.randbits(40), help="of the first case (default: random)")
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="the most for each target")
    options = parser.parse_args()
    names = options.target or list(targets)

    found = False
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    for name in names:
        result = fuzz(targets[name], options.seed, cases=options.cases, seconds=60 * options.minutes / len(names))
        for find in result.finds:
            print(f"\n{parser.prog} --target {name} --seed {find.seed} --cases 1\n{find.problem}")
        print(f"{name}: {result.cases:,} cases from seed {options.seed}, {len(result.finds)} finds", flush=True)
        found = found or bool(result.finds)
    return int(found)


if __name__ == "__main__":
    sys.exit(main())
