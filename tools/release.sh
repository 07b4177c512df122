#!/usr/bin/env bash
# Writes the sdist to dist/, and the manylinux wheels that are built from it: one for Python 3.11, and one with
# the stable ABI for 3.12 and later. micromamba fetches the compilers, so it needs no container.
#   tools/release.sh [x86_64] [aarch64]     both by default
set -euo pipefail
cd "$(dirname "$0")/.."

readonly gcc=14.3 glibc=2.28
readonly work=$PWD/build/release-tools source=$PWD/build/release-source dist=$PWD/dist
(($#)) || set -- x86_64 aarch64
command -v micromamba >/dev/null || { echo 'A release needs micromamba on the PATH.' >&2; exit 1; }

fetch() {
  local prefix=$work/$1
  shift
  [[ -e $prefix/fetched && $(<"$prefix/fetched") == "$*" ]] && return
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/fetched"
}

tool() { "$work/python3.12/bin/python" -m "$@"; }

# Both Pythons use one folder of packages. NVIDIA's headers then stay in place, and the library is built once.
fetch_tools() {
  fetch python3.11 python=3.11
  fetch python3.12 python=3.12 'pip>=25.1'
  rm -rf "$work/packages"
  tool pip install --quiet --no-compile --target "$work/packages" --group release
  export PYTHONPATH=$work/packages PATH=$work/packages/bin:$PATH
}

build_sdist() {
  rm -rf "$source"
  tool build --quiet --sdist --no-isolation --outdir "$source"
  tar -xzf "$source"/*.tar.gz -C "$source" --strip-components=1
  mv "$source"/*.tar.gz "$dist"
}

# The C++ library is linked in, since the systems of that glibc have an older one.
compile_wheel() {
  local arch=$1 python=$2 compiler=$3
  rm -f "$source/build/$arch/CMakeCache.txt" # it remembers the other Python
  CC=$compiler-gcc CXX=$compiler-g++ LDFLAGS='-static-libstdc++ -Wl,--exclude-libs,ALL -s' \
    _PYTHON_HOST_PLATFORM=linux-$arch SETUPTOOLS_EXT_SUFFIX=${suffix[$python]/ARCH/$arch} \
    "$work/python$python/bin/python" -m build --quiet --wheel --no-isolation --outdir "$source/wheel" "$source" \
    -C build-dir="build/$arch" -C install.strip=false \
    -C cmake.define.CMAKE_SYSTEM_NAME=Linux -C cmake.define.CMAKE_SYSTEM_PROCESSOR="$arch"
}
declare -rA suffix=([3.11]=.cpython-311-ARCH-linux-gnu.so [3.12]=.abi3.so)

# auditwheel would rename libgomp, and a process with torch would then have two pools of threads that fight for
# the cores. Under its own name, whichever copy is loaded first serves both.
add_openmp() {
  local compiler=$1 folder
  tool wheel unpack --dest "$source/wheel" "$source"/wheel/*.whl >/dev/null
  rm "$source"/wheel/*.whl
  folder=$(echo "$source"/wheel/moiety-*)
  cp "$("$compiler-gcc" -print-file-name=libgomp.so)" "$folder/moiety/libgomp.so.1"
  "$compiler-strip" "$folder/moiety/libgomp.so.1"
  cp "$work/python3.12/share/licenses/gcc-libs/RUNTIME.LIBRARY.EXCEPTION" "$folder"/*.dist-info/licenses/
  for library in "$folder"/moiety/*.so*; do patchelf --set-rpath '$ORIGIN' "$library"; done
  tool wheel pack --dest-dir "$source/wheel" "$folder" >/dev/null
}

# auditwheel finds the oldest systems that have all that the wheel needs.
tag_wheel() {
  local wheel
  tool auditwheel repair --plat auto --wheel-dir "$source/wheel/tagged" "$source"/wheel/*.whl
  wheel=$(echo "$source"/wheel/tagged/*.whl)
  if ! [[ $wheel =~ manylinux_2_([0-9]+) ]] || ((BASH_REMATCH[1] > ${glibc#2.})); then
    echo "$wheel needs a glibc newer than $glibc." >&2
    exit 1
  fi
  mv "$wheel" "$dist"
}

build_wheels() {
  local arch=$1 python
  local platform=linux-${arch/x86_64/64} prefix=$work/gcc-$arch
  local compiler=$prefix/bin/$arch-conda-linux-gnu
  fetch "gcc-$arch" "gxx_impl_$platform=$gcc" "sysroot_$platform=$glibc"
  for python in 3.11 3.12; do
    rm -rf "$source/wheel"
    compile_wheel "$arch" $python "$compiler"
    add_openmp "$compiler"
    tag_wheel
  done
}

mkdir -p "$dist"
fetch_tools
build_sdist
for arch in "$@"; do build_wheels "$arch"; done
ls "$dist"
