#!/usr/bin/env bash
# MB-MPO at the budget of RLlib's reference results, with the paper's large models. Arguments go on to sweep.py.
source "$(dirname -- "${BASH_SOURCE[0]}")/sweep.bash"

sweep --out runs/mbmpo --archs mbmpo --base-flags "--model-hidden-dim 512" --task HalfCheetah-v4 --task Hopper-v4 "$@"
