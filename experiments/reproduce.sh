#!/usr/bin/env bash
# Makes the files in experiments/results. DATA is the folder that docs/benchmarks.md describes.
#
#     experiments/reproduce.sh DATA [compression] [miniature] [smollm2]
set -euo pipefail
here=$(dirname "$0") data=$1 runs=${RUNS:-runs}
english=(--keep "en=$data/corpus/en.jsonl.gz")
hindi=(--data "hi=$data/corpus/hi.jsonl.gz")
kubernetes=(--data "k8s=$data/domain/kubernetes.jsonl.gz")
arc=(--task "arc_easy=$data/tasks/arc_easy_en.jsonl")

keep_results() {
    mkdir -p "$here/results"
    for kind in csv png; do cp "$runs/$1/results.$kind" "$here/results/$1.$kind"; done
}

sweep() {
    iptx sweep "$here/$2.py" --workdir "$runs/$2-$1" --shared "$runs/steps-$1" "${english[@]}" "${@:3}"
    keep_results "$2-$1"
}

domain() {
    iptx profile --model "$2" "${kubernetes[@]}" "${english[@]}" --new-tokens 256 --out "$runs/terms-$1"
    sweep "$1" domain --model "$2" "${kubernetes[@]}" --terms "$runs/terms-$1/terms.txt" "${arc[@]}" \
        --config.checks.cloze_items=300 "${@:3}"
}

compression() {
    python "$here/compression.py" "$data" --out "$runs/compression"
    keep_results compression
}

miniature() {
    iptx run --config "$here/../configs/miniature.py" --workdir "$runs/miniature" --data "en=$data/corpus/en.jsonl.gz"
    local model=$runs/miniature/model
    local lengths=(--config.stage1.tokens=120e3 --config.stage2.tokens=80e3 --config.stage2.learning_rate=5e-4
        --config.checkpoint_every=1000)
    for name in stages mixture init vocab_size; do
        sweep miniature $name --model "$model" "${hindi[@]}" --data "vi=$data/corpus/vi.jsonl.gz" --new-tokens 1024 \
            "${lengths[@]}"
    done
    domain miniature "$model" "${lengths[@]}"
}

smollm2() {
    local each=(--seeds 0 --config.eval_bytes=16000 --config.curve_points=1 --config.checkpoint_every=1000)
    local languages=("${hindi[@]}" --new-tokens 2048 "${arc[@]}" --config.checks.task_items=500
        --config.stage1.tokens=120e3 --config.stage2.tokens=80e3 "${each[@]}")
    sweep smollm2 stages "${languages[@]}" --only both_stages all_rows_first everything no_new_tokens
    sweep smollm2 mixture "${languages[@]}" --only balanced english_only
    domain smollm2 HuggingFaceTB/SmolLM2-135M --config.stage1.tokens=230e3 "${each[@]}"
}

parts=("${@:2}")
for part in ${parts[@]:-compression miniature smollm2}; do "$part"; done
