# What the pods of all three deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # A Service called tokencx would otherwise set TOKENCX_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 130 # a request may take 120 s
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: tokencx
          envFrom:
            - configMapRef:
                name: tokencx-settings
          env:
            - name: TOKENCX_REDIS_URL
              valueFrom:
                secretKeyRef: {name: tokencx, key: redis-url}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: home, mountPath: /var/lib/tokencx}
      volumes:
        - name: home
          persistentVolumeClaim:
            claimName: tokencx-home
