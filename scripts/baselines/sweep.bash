# Gives the baselines `sweep`. Its Python is $PYTHON, else the active environment's, else the checkout's .venv.
set -euo pipefail

# PPO as CleanRL and RLBenchNet (arXiv 2505.15040) set it for Atari, in place of our preset.
papers_atari_ppo="--num-envs 16 --num-steps 128 --num-minibatches 8 --update-epochs 4 --learning-rate 2.5e-4 --steer-kl 0
  --no-muon --gae-lambda 0.95 --clip-coef 0.1 --clip-vloss --vf-coef 0.5 --hidden-dim 512 --no-layer-norm --no-bfloat16
  --no-rnn-skip --mamba-lr-scale 1"

sweep() {
  local root python=python3
  root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
  if [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$root/.venv/bin/python" ]; then python=$root/.venv/bin/python; fi
  exec "${PYTHON:-$python}" "$root/scripts/sweep.py" "$@"
}
