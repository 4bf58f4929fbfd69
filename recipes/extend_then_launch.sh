#!/usr/bin/env bash
# For setups that partition the weights while loading: extend and save in one process, then launch on the result.
set -euo pipefail
if (($# < 5)); then
    echo "usage: [COMPRESS=N] [COLUMN=text] $0 CONFIG SCRIPT MODEL DATA OUTPUT [more arguments for SCRIPT]" >&2
    exit 2
fi
config=$1 script=$2 model=$3 data=$4 output=$5
shift 5

vocab-extender extend "$data" --column "${COLUMN:-text}" --compress "${COMPRESS:-0}" \
    --model "$model" --output "$output/extended" --overwrite
accelerate launch --config_file "$config" "$script" \
    --model "$output/extended" --data "$data" --column "${COLUMN:-text}" --output "$output/trained" "$@"
