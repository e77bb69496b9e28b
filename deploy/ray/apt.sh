#!/usr/bin/env bash
# Installs the Ubuntu packages that are its arguments. A new machine runs its own updates first, and holds apt's locks.
set -euo pipefail

# apt's lock timeout covers only dpkg's lock, and not the lock on the lists that `update` takes.
for attempt in {1..60}; do
    if sudo apt-get update; then
        exec sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --yes "$@"
    fi
    sleep 10
done
echo "error: apt-get update has failed $attempt times in ten minutes, for the reason above" >&2
exit 1
