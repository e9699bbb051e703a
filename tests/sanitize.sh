#!/usr/bin/env bash
# Runs the tests under a sanitizer; further arguments go to pytest.
#   tests/sanitize.sh cpu                  the C++ and the emulated CUDA C++ under GCC's ASan and UBSan
#   tests/sanitize.sh memcheck|racecheck   the GPU kernels under compute-sanitizer
set -euo pipefail
cd "$(dirname "$0")/.."
tool=$1
shift
tests=("$(python -c 'import sys; print(sys.executable)')" -m pytest --quiet --capture=sys)

if [ "$tool" != cpu ]; then
  [ $# -gt 0 ] || set -- tests/ops tests/graph tests/sampling
  # Torch's allocator would hide an access that stays within its pool. CUDA graphs cannot do without it.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  exec compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes application-only \
    --kernel-name 'regex=^[a-z_]+_kernel$' --kernel-name kns=hetkern \
    "${tests[@]}" -k "(triton or cuda) and not (cuda_graph or captur or replay or 10000 or compile or opcheck)" "$@"
fi

[ $# -gt 0 ] || set -- tests/ops tests/graph tests/sampling tests/content tests/data tests/pyg
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git ls-files -z | xargs -0 cp --parents --no-dereference --target-directory "$copy"
cd "$copy"
flags="-fsanitize=address,undefined -fno-sanitize-recover=all"
export CFLAGS=$flags CXXFLAGS=$flags LDFLAGS=$flags
HETKERN_STRICT_BUILD=1 HETKERN_LIBRARIES=${HETKERN_LIBRARIES:-cpu,cpu_avx512} python setup.py --quiet build_ext --inplace
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
  TRITON_INTERPRET=0 "${tests[@]}" -k "not compile" "$@"
