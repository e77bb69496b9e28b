#!/usr/bin/env bash
# On a worker, after `ray start`. Its raylet ends when the head is gone, but Ray's log monitor would stay for ever.
set -euo pipefail
raylet=$(pgrep --newest --exact raylet)
monitor=$(pgrep --newest --full ray/_private/log_monitor.py) || exit 0
(
    trap '' HUP
    tail --pid="$raylet" --follow /dev/null
    kill "$monitor"
) </dev/null &>/dev/null &
