# What the worker and the build worker share: one GPU each, and a heartbeat file as their probe.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tokencx
          image: tokencx-worker
          env:
            # With `auto`, a missing GPU would give a slow service in place of an error.
            - {name: TOKENCX_DEVICE, value: cuda}
            - {name: TOKENCX_HEARTBEAT_FILE, value: /tmp/alive}
            # These lie on the shared volume, so that a new pod downloads and compiles nothing.
            - {name: HF_HOME, value: /var/lib/tokencx/cache/huggingface}
            - {name: TRITON_CACHE_DIR, value: /var/lib/tokencx/cache/triton}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
          startupProbe:
            exec:
              command: [test, -e, /tmp/alive]
            periodSeconds: 5
            failureThreshold: 180 # the first start downloads the weights
          # This is not a liveness probe, because the heartbeat also stops while Redis is away, and
          # a restart would not help then. A worker that is stuck exits by itself.
          readinessProbe:
            exec:
              command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."]
