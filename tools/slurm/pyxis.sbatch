#!/usr/bin/env bash
# In the image MEGARL_IMAGE under Pyxis, on any number of nodes. MEGARL_MOUNTS adds mounts.
#   sbatch tools/slurm/pyxis.sbatch RECIPE [CONFIG.yaml] [key=value ...]
#SBATCH --job-name=megarl
#SBATCH --nodes=4
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Allow for two steps and a checkpoint.
#SBATCH --signal=B:USR1@1800

step_options=(
    --container-image="${MEGARL_IMAGE:?name a .sqsh file or an image}"
    --container-name="megarl-$SLURM_JOB_ID"
    --container-mounts="$PWD:$PWD${MEGARL_MOUNTS:+,$MEGARL_MOUNTS}"
    --container-workdir="$PWD"
)

# Slurm runs a copy of this file, so it is asked where the original is.
original=$(scontrol show job "$SLURM_JOB_ID" | grep -oP -m 1 'Command=\K.*?\.sbatch')
# shellcheck source=tools/slurm/job.sh
source "$(dirname "$original")/job.sh"
