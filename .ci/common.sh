# shellcheck shell=bash
# What the scripts that run another system's Python have in common. They are for Debian 12.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034
systems=${SPARSEKIT_SYSTEMS:-$checkout/.systems} # where those systems are installed

# debian_packages NAME...: install those that are absent.
debian_packages() {
  local as_root=() present
  present=$(dpkg-query -W -f '${Status}\n' "$@" 2> /dev/null | grep -c 'ok installed' || true)
  [ "$present" = $# ] && return
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "$@" > /dev/null
}

# foreign_wheels FOLDER TORCH_VERSION PIP_ARGUMENT...: install what sparsekit and its kernels'
# tests import, for another system.
#
# torch comes without its dependencies, since pip would pick those of this machine, CUDA included.
foreign_wheels() {
  local pip=(python3 -m pip install -qq --no-compile --root-user-action ignore --no-warn-conflicts
    --only-binary :all: --python-version 3.11 --target "$1")
  local torch=$2
  shift 2
  "${pip[@]}" "$@" -c "$checkout/constraints.txt" numpy scipy numba tabulate safetensors \
    platformdirs tqdm psutil pytest hypothesis filelock fsspec jinja2 networkx sympy \
    typing_extensions
  "${pip[@]}" "$@" --no-deps "torch==$torch"
}
