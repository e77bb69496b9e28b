# A small Redis for Ray's state, with which the cluster outlives its head pod. This manifest has never been applied.
# It is one pod. While it is down, Ray's head is down too, and streams go on. If you have a Redis already, put its address
# into kuberay.yaml instead.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moesaic-redis
spec:
  serviceName: moesaic-redis
  selector:
    matchLabels: &labels {app: moesaic-redis}
  template:
    metadata:
      labels: *labels
    spec:
      affinity:
        podAntiAffinity:  # so that the loss of the head's machine does not take Redis along
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {ray.io/cluster: moesaic, ray.io/node-type: head}
      containers:
        - name: redis
          image: redis:7
          # Each write goes to disk before it is confirmed, or a restart could forget a worker that has been started.
          args: [redis-server, --requirepass, $(REDIS_PASSWORD), --appendonly, "yes", --appendfsync, always]
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: moesaic, key: redis-password}}}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            limits: {cpu: 1, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moesaic-redis
spec:
  selector: {app: moesaic-redis}
  ports:
    - {name: redis, port: 6379}
