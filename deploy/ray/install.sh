#!/usr/bin/env bash
# Installs Moesaic from ~/.moesaic/source into its own virtual environment, and puts that on the PATH for the commands
# that `ray up` runs. Any arguments are additional packages to install.
# The first install takes its versions from constraints.txt. The head node then records all installed versions in
# ~/.moesaic/versions.txt, which Ray copies to the other nodes. So a node that joins later gets the same versions.
set -euo pipefail
state=~/.moesaic
chmod 700 $state
[[ -s $state/versions.txt ]] || cp $state/source/deploy/ray/constraints.txt $state/versions.txt

python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("error: Moesaic needs Python 3.11 or later")'
[[ -x $state/venv/bin/pip ]] || python3 -m venv $state/venv
$state/venv/bin/pip install --quiet --constraint $state/versions.txt $state/source "$@"
$state/venv/bin/pip list --format=freeze --exclude moesaic --exclude pip >$state/versions.txt

cat >$state/env <<'END'
export PATH=~/.moesaic/venv/bin:$PATH
export RAY_worker_niceness=0  # Ray's default is 15
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor  # or Ray refuses a node with 3.12.4 beside a head with 3.12.3
if [ -r ~/.moesaic/redis.env ]; then  # how long every process of Ray waits for the head to come back
    export RAY_gcs_rpc_server_reconnect_timeout_s=$(. ~/.moesaic/redis.env; echo "${HEAD_TIMEOUT_S:-3600}")
fi
if [ -r ~/.moesaic/admin.key ]; then export MOESAIC_API_KEY=$(cat ~/.moesaic/admin.key); fi
END
grep -qs '\.moesaic/env' ~/.bashrc || printf '\n. ~/.moesaic/env\n' >>~/.bashrc
