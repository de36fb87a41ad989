#!/bin/sh
# Installs the project in the current folder into a new virtual environment: install.sh FOLDER [EXTRAS]
# torch and torchvision come from TORCH_INDEX, or from PyTorch's index for CUDA_VERSION, or else from PyPI.
set -eu
refuse() {
  echo "Error: $*" >&2
  exit 1
}

case "${CUDA_VERSION:-}:${2:-}" in
  :*) ;;
  *:*vllm*) refuse "vLLM on PyPI is built for CUDA 13, which needs driver 580. Leave out CUDA_VERSION or the vllm extra." ;;
  [1-9][0-9].[0-9]:*) TORCH_INDEX="https://download.pytorch.org/whl/cu$(echo "$CUDA_VERSION" | tr -d .)" ;;
  *) refuse "CUDA_VERSION must be a version such as 12.6, not '$CUDA_VERSION'." ;;
esac

python -m venv "$1"
pip="$1/bin/pip install --no-cache-dir"

case "${2:-}" in
  *vllm*) constraints=/dev/null ;; # vLLM pins torch and transformers itself
  *) constraints=constraints.txt ;;
esac
if [ -n "${TORCH_INDEX:-}" ]; then
  $pip -c "$constraints" --no-deps --index-url "$TORCH_INDEX" torch torchvision ||
    refuse "$(grep ^torch== "$constraints" || echo torch) and its torchvision cannot be installed from $TORCH_INDEX."
fi
$pip -c "$constraints" ".[torchvision${2:+,$2}]"
# Without a compiler the install would succeed with the slow kernels, which an image must not.
"$1/bin/python" -c "import manymodal.backends.cpu.backend"
# A torchvision that was built for another torch installs too, and fails only here.
"$1/bin/python" -c "import torchvision"
