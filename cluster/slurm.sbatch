#!/bin/bash
# From the checkout, with dz's environment active:
#   sbatch cluster/slurm.sbatch SOURCE STORE --target COLUMN --interface ib0
# This job holds the client and the scheduler. If Slurm requeues it, the build resumes.
#SBATCH --job-name=dz
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail
exec python cluster/slurm.py "$@"
