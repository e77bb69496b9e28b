#!/usr/bin/env bash
# On the head: makes an admin key and a clients' key, once, and then serves. Arguments go to `moesaic serve`.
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
moesaic serve --ray-address auto --detach --config $state/source/deploy/configs/cluster.yaml \
    --set router.host=0.0.0.0 --set router.keys_file=$state/keys.yaml "$@"
echo "The keys are in $state/client.key and $state/admin.key on the head."
