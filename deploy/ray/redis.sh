# Sourced on the head node before `ray start`, which is given `redis_options`. If ~/.moesaic/redis.env exists, Ray keeps
# its state in the Redis that the file names, so that the head node can come back after a failure. The file sets:
#   REDIS_ADDRESS=HOST:PORT   a Redis on another machine; write rediss://HOST:PORT for TLS
#   REDIS_PASSWORD=...        optional
#   REDIS_NAMESPACE=moesaic   optional; each cluster that shares the Redis needs its own
#   HEAD_TIMEOUT_S=3600       optional; how long the other nodes go on without the head node
redis_options=()
if [[ -r ~/.moesaic/redis.env ]]; then
    . ~/.moesaic/redis.env
    if [[ -z ${REDIS_ADDRESS:-} ]]; then
        echo "error: ~/.moesaic/redis.env does not set REDIS_ADDRESS" >&2
        exit 1
    fi
    export RAY_REDIS_ADDRESS=$REDIS_ADDRESS RAY_external_storage_namespace=${REDIS_NAMESPACE:-moesaic}
    # Ray's autoscaler lists your own machines in a file under RAY_TMPDIR. If a reboot emptied /tmp and took that file,
    # the autoscaler would set the running machines up again, and so end their workers.
    export RAY_TMPDIR=~/.moesaic
    redis_options=(--temp-dir=/tmp/ray "--redis-password=${REDIS_PASSWORD:-}")
fi
