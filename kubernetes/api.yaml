apiVersion: apps/v1
kind: Deployment
metadata:
  name: api
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: api}
  template:
    metadata:
      labels: {app.kubernetes.io/component: api}
    spec:
      containers:
        - name: tokencx
          image: tokencx-api
          command: [tokencx, api, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: TOKENCX_API_KEYS
              valueFrom:
                secretKeyRef: {name: tokencx, key: api-keys}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi} # the default budgets for decoding and uploads, with room to spare
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          # /readyz fails while no worker is ready, which would also take the jobs' results and
          # the autoscaler's metrics out of the Service.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata:
  name: api
spec:
  selector: {app.kubernetes.io/component: api}
  ports:
    - {name: http, port: 80, targetPort: http}
