# KEDA reads the length of the queue from the API's /metrics. In another namespace, change the URLs.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 1 # with no worker, the API refuses requests and so the queue stays empty
  maxReplicaCount: 8
  triggers:
    - type: metrics-api
      name: requests
      authenticationRef:
        name: tokencx-metrics
      metadata:
        url: http://api.tokencx.svc/metrics
        format: prometheus
        valueLocation: tokencx_queue_depth{lane="single"}
        targetValue: "32" # waiting requests for each worker
        authMode: bearer
    - type: metrics-api
      name: jobs
      authenticationRef:
        name: tokencx-metrics
      metadata:
        url: http://api.tokencx.svc/metrics
        format: prometheus
        valueLocation: tokencx_queue_depth{lane="bulk"}
        targetValue: "50000" # waiting photos of jobs for each worker
        authMode: bearer
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: tokencx-metrics
spec:
  secretTargetRef:
    - {parameter: token, name: tokencx, key: metrics-key}
