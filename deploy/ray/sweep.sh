#!/usr/bin/env bash
# Runs on each node but the head node, after `ray start`. The raylet exits when the head node is gone, but Ray's log
# monitor and agents would keep running. This script waits in the background, and kills them once the raylet has exited.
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
