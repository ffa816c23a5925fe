#!/bin/sh
# `halimede serve` with these arguments. A leading `vllm serve`, as in the cards' launch lines, is dropped.
set -eu

case "${1:-} ${2:-}" in
    "vllm serve" | */"vllm serve" | "halimede serve") shift 2 ;;
    "/opt/entrypoint.sh "*) shift ;;
esac

# Where the runtime keeps ports below 1024 for root, this copy of setpriv passes on the right to bind them, and no
# other. The loader removes two variables from the environment of such a program, so they are given again.
low_ports="$(dirname "$0")/bind-low-ports"
grant="--inh-caps=+net_bind_service --ambient-caps=+net_bind_service"
# shellcheck disable=SC2086
if [ "$(id -u)" != 0 ] && "$low_ports" $grant true 2>/dev/null; then
    exec "$low_ports" $grant env ${LD_LIBRARY_PATH:+"LD_LIBRARY_PATH=$LD_LIBRARY_PATH"} ${TMPDIR:+"TMPDIR=$TMPDIR"} \
        halimede serve "$@"
fi
exec halimede serve "$@"
