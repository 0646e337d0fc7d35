#!/usr/bin/env bash
# Makes the files in experiments/results. DATA is the folder that docs/benchmarks.md describes.
#
#     experiments/reproduce.sh DATA [PART ...]
#
# The parts are the functions in the last line. Each resumes, and `sizes` wants an otherwise idle machine.
set -euo pipefail
here=$(dirname "$0") data=$1 runs=${RUNS:-runs}
english=(--keep "en=$data/corpus/en.jsonl.gz")
hindi=(--data "hi=$data/corpus/hi.jsonl.gz")
kubernetes=(--data "k8s=$data/domain/kubernetes.jsonl.gz")
arc=(--task "arc_easy=$data/tasks/arc_easy_en.jsonl")
miniature=(--model "$runs/miniature/model" --config.stage1.tokens=120e3 --config.stage2.tokens=80e3
    --config.stage2.learning_rate=5e-4 --config.checkpoint_every=1000)
two_languages=("${hindi[@]}" --data "vi=$data/corpus/vi.jsonl.gz" --new-tokens 1024)
smollm2=(--model HuggingFaceTB/SmolLM2-135M --seeds 0 --config.eval_bytes=16000 --config.curve_points=1
    --config.checkpoint_every=1000)

keep_results() {
    mkdir -p "$here/results"
    for kind in csv png; do cp "$runs/$1/results.$kind" "$here/results/$1.$kind"; done
}

sweep() {
    iptx sweep "$here/$2.py" --workdir "$runs/$2-$1" --shared "$runs/steps-$1" "${english[@]}" "${@:3}"
    keep_results "$2-$1"
}

domain() {  # The flags begin with --model MODEL.
    iptx profile "${@:2:2}" "${kubernetes[@]}" "${english[@]}" --new-tokens 256 --out "$runs/terms-$1"
    sweep "$1" domain "${kubernetes[@]}" --terms "$runs/terms-$1/terms.txt" "${arc[@]}" \
        --config.checks.cloze_items=300 "${@:2}"
}

compression() {
    python "$here/languages.py" "$data" --out "$runs/compression"
    keep_results compression
}

pretrain() {
    iptx run --config "$here/../configs/miniature.py" --workdir "$runs/miniature" --data "en=$data/corpus/en.jsonl.gz"
}

miniature() {
    for name in stages mixture init; do sweep miniature $name "${miniature[@]}" "${two_languages[@]}"; done
    domain miniature "${miniature[@]}"
}

recovery() {  # A tenth of the Hindi, so that the published recipe converges.
    gzip -dc "$data/corpus/hi.jsonl.gz" | awk 'NR % 10 == 0' > "$runs/hi-tenth.jsonl"
    local flags=(--model "$runs/miniature/model" --data "hi=$runs/hi-tenth.jsonl" --new-tokens 1024
        --config.stage2.learning_rate=5e-4 --config.checks.samples=0 --config.checks.cloze_items=0
        --config.checkpoint_every=1000)
    sweep converged recovery "${flags[@]}" --config.stage2.tokens=1.2e6 --config.curve_points=7 \
        --only default report default_shorter
    sweep parts recovery "${flags[@]}" --config.stage2.tokens=80e3 --config.curve_points=0 --seeds 0
}

sizes() {
    sweep miniature vocab_size "${miniature[@]}" "${two_languages[@]}"
    sweep untrained-smollm2 vocab_size "${smollm2[@]}" "${hindi[@]}" --data "th=$data/corpus/th.jsonl.gz" --split auto \
        --config.stage1.steps=0 --config.stage2.steps=0 --config.checks.samples=0 --config.checks.cloze_items=0 \
        --config.eval_bytes=2000
}

smollm2() {
    local flags=("${smollm2[@]}" "${hindi[@]}" --new-tokens 2048 "${arc[@]}" --config.checks.task_items=500
        --config.stage1.tokens=120e3 --config.stage2.tokens=80e3)
    sweep smollm2 stages "${flags[@]}" --only both_stages all_rows_first everything no_new_tokens
    sweep smollm2 mixture "${flags[@]}" --only balanced english_only
}

smollm2_domain() {
    domain smollm2 "${smollm2[@]}" --config.stage1.tokens=190e3
}

parts=("${@:2}")
for part in ${parts[@]:-compression pretrain miniature recovery sizes smollm2 smollm2_domain}; do "$part"; done
