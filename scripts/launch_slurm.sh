#!/usr/bin/env bash
# Starts or resumes a run under Slurm, with one task for each GPU. `iptx` must be on the PATH.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 scripts/launch_slurm.sh --workdir /shared/run ...
#
# The run gets SIGTERM five minutes before its time is up, saves, and is queued again.
#SBATCH --job-name=iptx
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

srun iptx run --distributed "$@"
status=$?
if [ "$status" -eq 143 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
