#!/usr/bin/env bash
# Installs the Ubuntu packages given as arguments. It waits for apt's locks, which a new machine holds while it runs its
# own first updates.
set -euo pipefail

# apt's lock timeout covers only dpkg's lock. `update` takes a different lock, on the package lists, so it is retried.
for attempt in {1..60}; do
    if sudo apt-get update; then
        exec sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --yes "$@"
    fi
    sleep 10
done
echo "error: apt-get update has failed $attempt times in ten minutes, for the reason above" >&2
exit 1
