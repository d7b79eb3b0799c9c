#!/usr/bin/env bash
# Installs instride from a wheel's absolute path or a URL into a new environment, and uses it there.
# Given the Python of an environment with the `test` extra, it also runs every framework's tests.
set -euo pipefail
requirement=${1:?usage: check_install.sh WHEEL_OR_URL [TEST_PYTHON]}
test_python=${2:-}
root=$(cd "$(dirname "$0")/.." && pwd)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
python3 -m venv env

env/bin/python -m pip install --quiet "$requirement"
env/bin/instride info

env/bin/python -m pip install --quiet numpy
env/bin/python - <<'PYTHON'
import instride
import numpy as np

q, k, v = np.random.default_rng(0).standard_normal((3, 1, 50, 2, 16), np.float32)
weights = np.tril(np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / 4))
expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
np.testing.assert_allclose(instride.attention(q, k, v, causal=True), expected, atol=1e-5)
print("attention is right from", instride.__file__)
PYTHON

if [ -n "$test_python" ]; then
  # The frameworks are borrowed, not installed again. This environment's instride comes first.
  site='import site; print(site.getsitepackages()[0])'
  env/bin/python -m pip uninstall --quiet --yes numpy
  "$test_python" -c "$site" > "$(env/bin/python -c "$site")/borrowed.pth"
  env/bin/python -c 'import instride, sys; assert instride._core.__file__.startswith(sys.prefix)'
  env/bin/python -m pytest -q -p no:cacheprovider "$root/tests/python/frameworks/test_every_framework.py"
fi
