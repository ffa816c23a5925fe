#!/bin/sh
# Installs Halimede into an existing Triton server, as the backends `halimede` and `mindie`.
set -eu

usage() {
    cat <<END
usage: $0 -p TRITON_HOME [-n]
  -p  the server's folder, which holds backends/python; in NVIDIA's images, /opt/tritonserver
  -n  install no Python package: Halimede is there already
The package goes into \$PYTHON (default: python3), which must be the Python that the server's Python backend uses.
END
}

fail() {
    echo "build.sh: $1" >&2
    exit 1
}

home="" with_package=true python=${PYTHON:-python3}
while getopts p:nh option; do
    case $option in
        p) home=$OPTARG ;;
        n) with_package=false ;;
        h) usage && exit ;;
        *) usage >&2 && exit 2 ;;
    esac
done
[ -n "$home" ] && [ $# -lt "$OPTIND" ] || { usage >&2 && exit 2; }

source=$(cd "$(dirname "$0")/.." && pwd)
backends=$home/backends
[ -f "$backends/python/libtriton_python.so" ] || fail "$backends/python/libtriton_python.so is missing: -p needs a Triton with the Python backend"
[ -w "$backends" ] || fail "$backends is not writable"
if [ -e "$backends/mindie/libtriton_mindie.so" ]; then
    fail "$backends/mindie holds MindIE's own backend, which Triton would load in place of this one: move that folder away"
fi

if $with_package; then
    # The server's Python backend works only with the major version of numpy that it was built for.
    numpy=$("$python" -c 'import numpy; print("numpy==" + numpy.__version__.split(".")[0] + ".*")') ||
        fail "$python has no numpy, so it is not the Python of this server: set PYTHON"
    "$python" -m pip install "${source}[engine]" "$numpy"
fi

for name in halimede mindie; do
    install -d -m 755 "$backends/$name"
    install -m 644 "$source/backend/model.py" "$backends/$name/model.py"
done
echo "Installed the backends halimede and mindie in $backends"
