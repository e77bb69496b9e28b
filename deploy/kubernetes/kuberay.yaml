# Moesaic on KubeRay. This manifest has never been applied to a cluster. Set the image and the model, then:
#   kubectl create secret generic moesaic --from-file=keys.yaml --from-literal=ray-token=$(openssl rand -hex 32) \
#       --from-literal=redis-password=$(openssl rand -hex 32)
#   kubectl apply -f deploy/kubernetes/redis.yaml -f deploy/kubernetes/kuberay.yaml
# For a gated model, add --from-literal=hub-token=TOKEN to the first command.
apiVersion: v1
kind: ConfigMap
metadata:
  name: moesaic
data:
  config.yaml: |
    version: 1
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    router: {host: 0.0.0.0, keys_file: /secrets/keys.yaml, replicas: 2}  # on the head, and on a worker pod
    autoscale:
      enabled: true
      attention: {max: 8}
      experts: {max: 8}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: moesaic
spec:
  rayVersion: 2.61.0
  gcsFaultToleranceOptions:  # it needs KubeRay 1.3 or later
    redisAddress: moesaic-redis:6379
    redisPassword: {valueFrom: {secretKeyRef: {name: moesaic, key: redis-password}}}
  enableInTreeAutoscaling: true
  autoscalerOptions:  # leave `version` unset, or KubeRay never restarts the container of `serve`
    env:
      - &auth-mode {name: RAY_AUTH_MODE, value: token}
      - &auth-token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: moesaic, key: ray-token}}}
  headGroupSpec:
    headService:  # the head pod is ready only once workers serve, so they must reach it before it is ready
      spec: {clusterIP: None, publishNotReadyAddresses: true}
    rayStartParams: {num-cpus: "0", object-store-memory: "200000000"}
    template:
      metadata: &metadata
        labels: {app: moesaic-router}
      spec:
        securityContext: &security {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        shareProcessNamespace: true  # a Ray driver finds its node by looking for the raylet's process
        terminationGracePeriodSeconds: 60  # keep this above the sleep in preStop
        containers:
          - name: ray-head  # the controller and the first router run here
            image: &image moesaic:latest
            env: &env
              - *auth-mode
              - *auth-token
              - &hub-token
                name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: moesaic, key: hub-token, optional: true}}
            resources:
              limits: {cpu: 4, memory: 8Gi}
              requests: {ephemeral-storage: 5Gi}
            lifecycle:
              preStop: {exec: {command: [sleep, "40"]}}  # keeps the router running while its open requests finish
            volumeMounts:
              - &ray {name: ray, mountPath: /tmp/ray}
              - &models {name: models, mountPath: /models}
              - &secrets {name: secrets, mountPath: /secrets, readOnly: true}
          - name: moesaic  # starts the cluster on the Ray head in this pod, or takes over the one that is running
            image: *image
            command:  # SIGTERM reaches only `tail`, so deleting this pod does not stop the cluster
              - bash
              - -c
              - >-
                moesaic serve --detach --ray-address auto --min-nodes 1 --config /config/config.yaml &&
                exec tail --follow --lines=0 /tmp/moesaic-*.log
            env: *env
            ports:
              - {name: grpc, containerPort: 50051}
              - {name: http, containerPort: 8000}
            resources:
              limits: {cpu: 1, memory: 2Gi}
            volumeMounts:
              - *ray
              - *models
              - {name: config, mountPath: /config}
              - *secrets
            startupProbe:  # allows an hour for nodes to join and download the model
              httpGet: {path: /health, port: http}
              periodSeconds: 10
              failureThreshold: 360
            readinessProbe: &has-router  # not /health: while workers are replaced, a router still queues requests
              tcpSocket: {port: 8000}
              periodSeconds: 2
            livenessProbe:  # it fails once the cluster has been stopped, and the restart starts a new one
              tcpSocket: {port: http}
              periodSeconds: 20
              failureThreshold: 6
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: models, emptyDir: {}}  # holds only the model's small files, since the head downloads no weights
          - {name: config, configMap: {name: moesaic}}
          - {name: secrets, secret: {secretName: moesaic}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 2
      rayStartParams: {object-store-memory: "200000000"}
      template:
        metadata: *metadata
        spec:
          restartPolicy: Never  # Ray's autoscaler treats a pod as one node, and loses track of a restarted container
          securityContext: *security
          containers:
            - name: ray-worker  # KubeRay adds its liveness probe
              image: *image
              env:
                - *auth-mode
                - *auth-token
                - *hub-token
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "3600"}  # how long it goes on without the head
              readinessProbe: *has-router  # so the service leaves out the pods without a router
              resources:
                limits: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 8}  # one pod per machine, so that its GPUs use NVLink
                requests: {ephemeral-storage: 20Gi}  # raise it to the checkpoint's size
              volumeMounts: [*models]
          volumes:
            - {name: models, emptyDir: {}}  # each pod downloads the checkpoint; a shared volume would avoid that
---
apiVersion: v1
kind: Service
metadata:
  name: moesaic
spec:
  selector: {app: moesaic-router}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
