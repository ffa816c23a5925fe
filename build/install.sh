#!/bin/sh
# Creates .venv, or brings it up to date: the package, its tools, tritonserver and perf_analyzer.
set -eu
cd "$(dirname "$0")/.."

supported() {
    "$1" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' 2>/dev/null
}

if [ ! -x .venv/bin/pip ]; then
    for python in ${PYTHON:-python3 python3.12 python3.11 python3.10} ""; do
        if [ -z "$python" ]; then
            echo "The supplied Triton server needs Python 3.10 to 3.12. Name one: make install PYTHON=/path/to/python" >&2
            exit 1
        fi
        supported "$python" && break
    done
    "$python" -m venv .venv
fi

.venv/bin/python -m pip install --quiet --no-compile --constraint build/constraints.txt --editable '.[dev]'
# pip would compile on one core, and leave out our own package. Some packages hold files that do not compile.
.venv/bin/python -m compileall -qq -j 0 -x '/(tests?|testing/_internal)/' .venv/lib backend || true
.venv/bin/halimede setup
