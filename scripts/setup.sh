# What scripts/demo, scripts/test and scripts/lint share. Sourced; every step is quick once done.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

build_packages=(g++ cmake ninja-build libfmt-dev nlohmann-json3-dev libxxhash-dev libcli11-dev)
test_packages=(doctest-dev libboost-context-dev make pkg-config)
# clang-tidy 22 skips system headers, and so takes half the time of earlier versions.
lint_packages=(git clang-format-19 clang-tidy-22)

step() { printf '\n== %s\n' "$*"; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }
installed() { [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# The first version of LLVM that is installed, else the first that apt offers.
llvm_package() {
  local name names=(llvm-{19,20,18,17,16,15}-dev)
  for name in "${names[@]}"; do
    if installed "$name"; then echo "$name"; return; fi
  done
  for name in "${names[@]}"; do
    if [[ $(apt-cache policy "$name" 2>/dev/null) =~ Candidate:\ [0-9] ]]; then echo "$name"; return; fi
  done
  echo "${names[0]}"
}

missing_packages() {
  local name
  for name in "${build_packages[@]}" "$(llvm_package)" "$@"; do
    installed "$name" || printf '%s ' "$name"
  done
  python3 -c 'import ensurepip' 2>/dev/null || printf 'python3-venv '
}

# Installs what the build needs, and the packages named. The tests need them; the demo does not.
install_packages() {
  if ! have apt-get; then
    echo "Without apt, nothing is installed. The build needs what Debian calls:" \
      "${build_packages[*]} llvm-19-dev python3-venv $*"
    return
  fi
  local missing apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  missing=$(missing_packages "$@")
  [[ -n $missing ]] || return 0
  if ((EUID != 0)); then
    if ! have sudo || ! { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; }; then
      die "packages are missing. As root, run: apt-get update && apt-get install $missing"
    fi
    apt=(sudo "${apt[@]}")
  fi
  step "Installing $missing"
  "${apt[@]}" update || echo "Could not refresh the package lists; trying with the old ones."
  missing=$(missing_packages "$@")
  # shellcheck disable=SC2086  # one word for each package
  "${apt[@]}" install -y --no-install-recommends $missing >/dev/null ||
    die "could not install these packages: $missing"
}

# For a user who may have neither root nor apt: CMake then fetches the libraries, and pip the tools.
install_what_can_be() {
  if have apt-get && { ((EUID == 0)) || sudo -n true 2>/dev/null; }; then
    (install_packages) || echo "Going on without them."
  fi
  have "${CXX:-c++}" || have g++ || have clang++ || die "there is no C++ compiler; name one in CXX"
  PATH=$PWD/.venv/bin:$PATH
  local tools=()
  [[ $(cmake --version 2>/dev/null) =~ version\ (3\.(2[2-9]|[3-9][0-9])|[4-9]) ]] || tools+=(cmake)
  have ninja || have make || tools+=(ninja)
  if ((${#tools[@]} > 0)); then
    echo "Downloading ${tools[*]} into .venv"
    pip_install --upgrade "${tools[@]}"
    hash -r
  fi
}

pip_install() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv ||
    die "python3 cannot make an environment; it needs its venv and ensurepip modules"
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile "$@" ||
    die "could not download from PyPI. With a network, run: .venv/bin/pip install $*"
}

# The library looks in build/nvrtc last, after the toolkit.
install_nvrtc() {
  local package=nvidia-cuda-nvrtc==13.0.\* versions='1[23]' driver
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true)
  if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then
    package=nvidia-cuda-nvrtc-cu12 versions=12
  fi
  [[ -z ${FLASHJIT_NVRTC:-} ]] || return 0
  [[ ! $(/sbin/ldconfig -p 2>/dev/null) =~ libnvrtc\.so\.$versions ]] || return 0
  local folder
  for folder in "${CUDA_HOME:-/usr/local/cuda}/lib*" '/usr/local/cuda*/lib*' 'build/nvrtc/nvidia/*/lib'; do
    if compgen -G "$folder/libnvrtc.so.$versions" >/dev/null; then return; fi
  done
  echo "Downloading NVRTC into build/nvrtc"
  pip_install --upgrade --target build/nvrtc "$package"
}

install_python_tools() {
  if cmp -s scripts/requirements.txt .venv/requirements.txt; then return; fi
  echo "Downloading PyTorch and the Python tools into .venv"
  pip_install -r scripts/requirements.txt
  cp scripts/requirements.txt .venv/requirements.txt
}

# Takes ON or OFF, for the tests. A folder that is already configured keeps its generator.
configure() {
  local generator=()
  if [[ ! -f build/CMakeCache.txt ]] && have ninja; then generator=(-G Ninja); fi
  cmake -S . -B build "${generator[@]}" --log-level=NOTICE -DFLASHJIT_BUILD_TESTS="$1"
}

# Configures build-$1 for the sanitizer $1, address or thread. The first also serves the fuzzers.
configure_sanitized() {
  local fuzz=OFF
  if [[ $1 == address ]]; then fuzz=ON; fi
  install_packages "${test_packages[@]}" clang-19 libclang-rt-19-dev
  CC=clang-19 CXX=clang++-19 cmake -S . -B "build-$1" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Sanitized -DCMAKE_C_FLAGS=-O1 -DCMAKE_CXX_FLAGS=-O1 \
    -DFLASHJIT_SANITIZE="$1" -DFLASHJIT_FUZZ=$fuzz
}

# Builds everything, with tests (ON) or without (OFF), while the functions named after that download.
build_while() {
  local tests=$1 download
  shift
  step "Building into build/"
  # In a process group of its own, so that a failed build also stops pip.
  set -m
  (for download in "$@"; do "$download"; done) </dev/null &
  local downloads=$!
  set +m
  # shellcheck disable=SC2064  # the number is meant to be expanded now
  trap "kill -- -$downloads 2>/dev/null" EXIT
  configure "$tests"
  cmake --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
  wait "$downloads"
  trap - EXIT
}
