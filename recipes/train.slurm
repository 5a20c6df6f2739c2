#!/bin/bash
# From the repository's root: sbatch recipes/train.slurm RECIPE OUT [FLAGS OF train.py]. Submit it again to continue.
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
# A batch job has not activated .venv, and may have no other Python.
python=${PYTHON:-$PWD/.venv/bin/python}
command -v "$python" > /dev/null || { echo "error: no $python; run make .venv/tensorboard, or set PYTHON" >&2; exit 1; }

host_gib=$(awk '/MemTotal/ { print int($2 / 1048576) }' /proc/meminfo)
"$python" train.py "$recipe" --dry-run --out "$out" --teachers "$teachers" \
    --nodes "$SLURM_NNODES" --gpus "$gpus" --host-gib "$host_gib" --gpu-gib "${GPU_GIB:-80}" "${@:3}"

# SIGTERM comes 5 minutes before the time limit. By default torchrun would leave only 30 s of them for saving.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-240}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / gpus))
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# If one node fails, srun ends the others: NCCL alone would wait for it until the timeout.
srun --kill-on-bad-exit=1 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    "$python" -m torch.distributed.run --nnodes "$SLURM_NNODES" --nproc-per-node "$gpus" \
    --rdzv-backend c10d --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \
    train.py "$recipe" --out "$out" --teachers "$teachers" "${@:3}"
