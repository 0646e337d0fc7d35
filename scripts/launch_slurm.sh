#!/usr/bin/env bash
# Starts or resumes a run under Slurm, with one task for each GPU. `iptx` must be on the PATH.
#
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 scripts/launch_slurm.sh --workdir /shared/run ...
#
# Five minutes before the job's time is up, the run is told to save, and the job is queued again.
#SBATCH --job-name=iptx
#SBATCH --signal=B:TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# A run only answers the signal while it trains. Before and after that, there is nothing to save.
stop() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    timeout 240 tail --pid="$run" --sleep-interval=0.1 -f /dev/null
    scontrol requeue "$SLURM_JOB_ID"
    exit 143
}
trap stop TERM

srun iptx run --distributed "$@" &
run=$!
wait "$run"
