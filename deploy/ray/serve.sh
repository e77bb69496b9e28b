#!/usr/bin/env bash
# Runs on the head node. It creates an admin key and a client key if they do not exist yet, and starts Moesaic.
# Any arguments are passed to `moesaic serve`.
set -euo pipefail
state=~/.moesaic

if [[ ! -e $state/keys.yaml ]]; then
    (
        umask 077
        for name in admin client; do python3 -c 'import secrets; print(secrets.token_hex(24))' >$state/$name.key; done
        cat >$state/keys.yaml <<END
version: 1
tenants:
  admin: {key: $(cat $state/admin.key), admin: true}
  client: {key: $(cat $state/client.key)}
END
    )
fi

config=$state/source/deploy/configs/cluster.yaml
previous=
for argument in "$@"; do
    if [[ $previous == --config ]]; then config=$argument; fi
    if [[ $argument == --config=* ]]; then config=${argument#--config=}; fi
    previous=$argument
done

# --set overrides the config, so first find out which router keys the config sets. Errors in the config are ignored
# here, because `serve` reports them.
given=$(
    python3 -P - "$config" 2>/dev/null <<'END' || true
import pathlib, sys
from moesaic.cluster.config.loader import load_config
print(*load_config(pathlib.Path(sys.argv[1])).router.model_fields_set)
END
)
defaults=()
[[ " $given " == *" host "* ]] || defaults+=(--set router.host=0.0.0.0)
[[ " $given " == *" keys_file "* ]] || defaults+=(--set "router.keys_file=$state/keys.yaml")

moesaic serve --ray-address auto --detach --config "$config" "${defaults[@]}" "$@"
echo "The keys in $state/keys.yaml are also in $state/client.key and $state/admin.key on the head."
