# The home: banks, models, concept names, jobs and downloaded weights. Every pod mounts it, so its
# storage class must offer ReadWriteMany, file locks and atomic renames, as NFSv4 does.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokencx-home
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
