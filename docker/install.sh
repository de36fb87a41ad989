#!/bin/sh
# Installs the project in the current folder into a new virtual environment: install.sh FOLDER [EXTRAS]
set -eu
python -m venv "$1"
pip="$1/bin/pip install --no-cache-dir"

case "${2:-}" in
  *vllm*) constraints=/dev/null ;; # vLLM pins torch and transformers itself
  *) constraints=constraints.txt ;;
esac
if [ -n "${TORCH_INDEX:-}" ]; then
  $pip -c "$constraints" --no-deps --index-url "$TORCH_INDEX" torch
fi
$pip -c "$constraints" ".${2:+[$2]}"
# Without a compiler the install would succeed with the slow kernels, which an image must not.
"$1/bin/python" -c "import manymodal.backends.cpu.backend"
