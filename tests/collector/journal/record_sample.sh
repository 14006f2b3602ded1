#!/bin/sh
# Records a sample for a NEW journal format. Samples of released formats are never made again.
# Usage, with nvres on the PATH: record_sample.sh format-N.sqlite
set -eu
NVRES_HOME=$(mktemp -d)
export NVRES_HOME NVRES_JOB=llama LOGNAME=operator
trap 'kill $collector; wait; rm -r "$NVRES_HOME"' EXIT

nvres collector --bind 127.0.0.1:0 > "$NVRES_HOME/greeting" &
collector=$!
until grep -q NVRES_COLLECTOR "$NVRES_HOME/greeting"; do sleep 0.2; done
env "$(grep -o 'NVRES_COLLECTOR=.*' "$NVRES_HOME/greeting")" \
    python -m nvres_tui.demo.simulation 4 --step-seconds 0.25 &
job=$!
until nvres report --json 2> /dev/null | grep -q '"last_seen"'; do sleep 0.5; done
sleep 3
nvres restart --yes --reason "a sample"
sleep 3
kill $job
wait $job
while [ -e "$NVRES_HOME"/journals/*-wal ]; do sleep 0.2; done
install -m 644 "$NVRES_HOME"/journals/*.sqlite "$1"
