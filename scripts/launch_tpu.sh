#!/usr/bin/env bash
# Installs this checkout on every host of a Cloud TPU slice, and starts or resumes a run there.
#
#   scripts/launch_tpu.sh TPU_NAME ZONE --workdir gs://BUCKET/run --config configs/report.py --data ...
#
# The run's flags are read on the hosts, in their copy of the checkout. Their own Python is too old, so uv
# fetches the one that .python-version names.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 TPU_NAME ZONE RUN_FLAGS..." >&2; exit 2; }
tpu=$1
everywhere=(--zone "$2" --worker all)
shift 2

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$(dirname "$0")/.."
git ls-files -z --cached --others --exclude-standard | tar --null --files-from - -czf "$scratch/iptx_jax.tar.gz"

gcloud compute tpus tpu-vm scp "$scratch/iptx_jax.tar.gz" "$tpu:" "${everywhere[@]}"
gcloud compute tpus tpu-vm ssh "$tpu" "${everywhere[@]}" --command \
    "mkdir -p iptx_jax && tar -xzf iptx_jax.tar.gz -C iptx_jax && cd iptx_jax &&
     python3 -m venv .venv-uv && .venv-uv/bin/pip install --quiet uv &&
     .venv-uv/bin/uv venv --quiet --allow-existing && .venv-uv/bin/uv pip install --quiet --python .venv '.[tpu]'"
gcloud compute tpus tpu-vm ssh "$tpu" "${everywhere[@]}" --command \
    "cd iptx_jax && .venv/bin/iptx run --distributed $(printf '%q ' "$@")"
