#!/bin/bash
# One nvres-run on each node. Give sbatch your site's options, then the script and its arguments:
#
#   sbatch --nodes=4 --gpus-per-node=8 examples/slurm.sbatch train.py --lr 3e-4
#   SPARES=1 sbatch --nodes=5 --gpus-per-node=8 examples/slurm.sbatch train.py
#
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill

set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# With these options Slurm lets the other nodes carry on when one of them is lost.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpu-bind=none \
    nvres-run \
    --nnodes="$((SLURM_JOB_NUM_NODES - ${SPARES:-0}))" \
    --nproc-per-node="${WORKERS:-auto}" \
    --max-restarts=3 \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$first_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id="$SLURM_JOB_ID" \
    "$@"
