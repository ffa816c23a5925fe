#!/bin/sh
# What both images share: the user `halimede`, its cache, and the programs in /opt.
set -eu
here=$(dirname "$0")

useradd --create-home --uid 10001 --user-group halimede
install -d -o halimede -g halimede /home/halimede/.cache # so that a new volume there belongs to the user
install -m 755 "$here/entrypoint.sh" /opt/entrypoint.sh
install -m 644 "$here/healthcheck.py" /opt/healthcheck.py
install -m 755 "$(command -v setpriv)" /opt/bind-low-ports
setcap cap_net_bind_service=p /opt/bind-low-ports
