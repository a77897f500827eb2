# A base for your own overlay, which names the images and the Secret. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tokencx
labels:
  - pairs:
      app.kubernetes.io/name: tokencx
    includeSelectors: true
resources:
  - storage.yaml
  - api.yaml
  - workers.yaml
  - autoscaling.yaml
configMapGenerator:
  - name: tokencx-settings
    literals:
      - TOKENCX_HOME=/var/lib/tokencx
patches:
  - path: pod.yaml
    target:
      kind: Deployment
  - path: worker-pod.yaml
    target:
      kind: Deployment
      name: worker|build-worker
