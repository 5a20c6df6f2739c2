#!/bin/bash
# From the repository's root: sbatch recipes/train.slurm RECIPE OUT. Submit it again to continue.
#SBATCH --job-name=nanovoice
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail
recipe=${1:?name a recipe} out=${2:?name a folder that every node can reach}
gpus=${GPUS:-8} teachers=${TEACHERS:-2}

python train.py "$recipe" --dry-run --nodes "$SLURM_NNODES" --gpus "$gpus" --teachers "$teachers"

# SIGTERM comes 5 minutes before the time limit. By default torchrun would leave only 30 s of them for saving.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-240}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / gpus))
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# If one node fails, srun ends the others: NCCL alone would wait for it until the timeout.
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus" \
    --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
    train.py "$recipe" --out "$out" --teachers "$teachers"
