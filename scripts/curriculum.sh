#!/usr/bin/env bash
# The curriculum in docs/using-agents.md: a GRU learns a T-maze of 256 steps afresh, and after one of 32.
# Usage: bash scripts/curriculum.sh [DIR]. Runs that are there already are not trained again.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd) out=${1:-runs/curriculum}

maze() { # 1,280 episodes, each of them one rollout
  local folder=$out/$1 length=$2
  [ -f "$folder/summary.json" ] || python "$root/ppo_lstm.py" --rnn-type gru --gym-id TMaze-v0 --run-dir "$folder" \
    --env-kwargs "{\"length\": $length}" --num-steps $((length + 1)) --total-timesteps $((1280 * (length + 1))) \
    --num-envs 32 --num-minibatches 2 --learning-rate 3e-3 "${@:3}" >&2
}

for seed in 1 2 3 4 5; do
  maze "short-$seed" 32 --seed $seed
  maze "after-$seed" 256 --seed $seed --init-from "$out/short-$seed"
  maze "fresh-$seed" 256 --seed $seed
done

python - "$out" <<'PYTHON'
import json, pathlib, sys

for folder in sorted(pathlib.Path(sys.argv[1]).glob("*-?")):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    solved = next((row["global_step"] for row in rows if row.get("charts/episodic_return", 0) >= 0.9), "never")
    print(folder.name, "reached 0.9:", solved, "final:", json.loads((folder / "summary.json").read_text())["final_return"])
PYTHON
