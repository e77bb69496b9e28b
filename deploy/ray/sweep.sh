#!/usr/bin/env bash
# On a worker, after `ray start`. Its raylet ends when the head is gone, but Ray's log monitor and agents would stay.
set -u
raylet=$(pgrep --newest --exact raylet) || exit 1
monitor=$(pgrep --newest --full ray/_private/log_monitor.py)
(
    trap '' HUP
    agents=
    while ps -o stat= -p "$raylet" | grep -qv Z; do
        agents=$(pgrep --parent "$raylet" || echo "$agents")
        sleep 1
    done
    kill -KILL $monitor $agents
) </dev/null &>/dev/null &
