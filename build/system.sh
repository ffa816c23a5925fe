#!/bin/sh
# The one system library that the tests need beside Python: Mooncake links against it. Without it, its tests are skipped.
set -u

.venv/bin/python -c 'import ctypes; ctypes.CDLL("libibverbs.so.1")' 2>/dev/null && exit 0
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    install() { apt-get install -qq -y --no-install-recommends libibverbs1 ibverbs-providers libnuma1 libcurl4 >/dev/null; }
    install 2>/dev/null || { apt-get update -qq && install; } && exit 0
fi
echo "The tests of split prefill will be skipped. They need root, and libibverbs1 with ibverbs-providers." >&2
