#!/usr/bin/env bash
# One node, in the environment that you submit from.
#   sbatch tools/slurm/single-node.sbatch RECIPE [CONFIG.yaml] [key=value ...]
#SBATCH --job-name=megarl
#SBATCH --nodes=1
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Allow for two steps and a checkpoint.
#SBATCH --signal=B:USR1@1800

# Slurm runs a copy of this file, so it is asked where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | grep -oP -m 1 'Command=\K.*?\.sbatch')
# shellcheck source=tools/slurm/job.sh
source "$(dirname "$original")/job.sh"
