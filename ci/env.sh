# Sourced by the project's scripts. Creates the pinned environment if it is missing or stale, and
# defines build(). All messages go to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
prefix=${ATTNCHECK_ENV:-$root/.env}

make_environment() {
  local tool
  tool=$(command -v micromamba || command -v mamba || command -v conda) ||
    tool=${MAMBA_EXE:-${CONDA_EXE:-}}
  if [ -z "$tool" ]; then
    echo "attncheck: install micromamba (or mamba, or conda), then run this again." >&2
    echo "It provides the compiler and libraries listed in environment.yml." >&2
    exit 2
  fi
  echo "attncheck: installing the environment in $prefix" >&2
  local subcommand=(create --yes)
  [ ! -d "$prefix/conda-meta" ] || subcommand=(update)
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$tool" env "${subcommand[@]}" --quiet --prefix "$prefix" \
    --file "$root/environment.yml" >&2 || {
    echo "attncheck: $tool could not install environment.yml" >&2
    exit 2
  }
  cp "$root/environment.yml" "$prefix/installed.yml"
}

[ -f "$prefix/installed.yml" ] && [ "$(<"$root/environment.yml")" = "$(<"$prefix/installed.yml")" ] ||
  make_environment

# build PRESET [TARGET...]: prints nothing if the targets are up to date.
build() (
  export PATH="$prefix/bin:$PATH" ATTNCHECK_ENV="$prefix" CCACHE_BASEDIR="$root"
  preset=$1
  shift
  cd "$root" || exit 2
  build_directory=build
  [ "$preset" = default ] || build_directory=build-$preset
  mkdir -p "$build_directory"
  # The lock serializes concurrent builds in one directory.
  exec 9>"$build_directory/lock"
  flock 9
  [ -f "$build_directory/build.ninja" ] || cmake --preset "$preset" >&2 || exit 2
  set -o pipefail
  ninja -C "$build_directory" -j "${ATTNCHECK_BUILD_JOBS:-$(nproc)}" "$@" |
    sed -u -E '/Entering directory|Re-checking globbed|no work to do/d' >&2 || exit 2
)
