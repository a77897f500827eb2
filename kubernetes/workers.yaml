# The worker has no `replicas`, because autoscaling.yaml sets them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      containers:
        - name: tokencx
          command: [tokencx, worker]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: build-worker
spec:
  replicas: 1
  strategy:
    type: Recreate # an upgrade then needs no spare GPU, and the running job resumes
  selector:
    matchLabels: {app.kubernetes.io/component: build-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: build-worker}
    spec:
      containers:
        - name: tokencx
          command: [tokencx, build-worker]
