#!/usr/bin/env bash
# The table of docs/deploy.md: trains agents, deploys them, and scores each file where only ONNX Runtime, NumPy and
# Gymnasium are installed. Usage: bash scripts/deploy_study.sh [DIR]. Runs that are there already are not trained again.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "${1:-runs/deploy}" && cd "${1:-runs/deploy}"
cp "$root/tests/support/plain_tasks.py" .
[ -d bare ] || { python -m venv bare && bare/bin/pip install -q onnxruntime numpy gymnasium; }

# Plays the printed program once for each of the 100 episodes of `evaluate --seed 0`, by their seeds.
cat >score.py <<'PYTHON'
import contextlib, io, json, re, sys
import numpy as np

name = sys.argv[1]
said, _, program = open(f"{name}.txt", encoding="utf-8").read().partition("\n\n")
scores = []
for seed in np.random.default_rng([0, 2**62]).integers(2**31, size=100):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(program.replace("seed=0", f"seed={seed}"), {})
    scores.append(float(printed.getvalue()))
size, time = (re.search(f"[0-9,]+ {unit}", said)[0] for unit in ("kB", "µs"))
print(f"| {name} | {json.load(open(f'{name}.json'))['mean_return']:.2f} | {np.mean(scores):.2f} | {size} | {time} |")
PYTHON

row() {
  local name=$1 script=$2 task=$3
  shift 3
  [ -f "$name/summary.json" ] || python "$root/$script.py" --gym-id "$task" --run-dir "$name" --threads 1 "$@" >&2
  python "$root/scripts/evaluate.py" "$name" --gym-id "$task" --greedy --episodes 100 --num-envs 100 --json >"$name.json"
  python "$root/scripts/deploy.py" "$name" --gym-id "$task" --out "$name.onnx" >"$name.txt"
  bare/bin/python score.py "$name"
}

masked=(CartPole-v1 --masked-indices 1,3 --total-timesteps 2e5)
printf '| Agent | `evaluate --greedy` | The file | Size | One step |\n|---|---|---|---|---|\n'
row ppo-1 ppo "${masked[@]}"
row ppo-4 ppo "${masked[@]}" --frame-stack 4
row lstm ppo_lstm "${masked[@]}"
row gru ppo_lstm "${masked[@]}" --rnn-type gru
row trxl ppo_trxl "${masked[@]}"
row gtrxl ppo_trxl "${masked[@]}" --gating
row mamba ppo_mamba "${masked[@]}"
row mamba2 ppo_mamba "${masked[@]}" --mamba-version v2
for core in mingru lru deltanet mamba3; do
  row $core ppo_core "${masked[@]}" --core $core
done
row images ppo plain_tasks:Catch-v0 --total-timesteps 6e4
row masks ppo Taxi-v4 --total-timesteps 5e5
row odd-units ppo_lstm plain_tasks:Boiler-v0 --total-timesteps 1e5 --observe-action --observe-reward
