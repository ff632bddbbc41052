#!/usr/bin/env bash
# Installs SeaweedFS and Azurite for `make test-buckets`, into the folder given. It needs micromamba and npm.
set -euo pipefail
folder=$(mkdir -p "$1" && cd "$1" && pwd)

for program in micromamba npm; do
  command -v $program >/dev/null || { echo "Install $program first: it fetches a server for these tests." >&2; exit 1; }
done

# A registry that fails for a moment should not fail the tests.
patiently() { "$@" || { sleep 5 && "$@"; } || { sleep 20 && "$@"; }; }

patiently micromamba create --yes --quiet --prefix "$folder/conda" --override-channels --channel conda-forge seaweedfs=4.18 &
seaweedfs=$!
patiently npm install --prefix "$folder/npm" --ignore-scripts --no-audit --no-fund --loglevel=error azurite@3.35.0
wait $seaweedfs
