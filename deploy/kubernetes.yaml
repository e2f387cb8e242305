# One server on one GPU, with a volume for its caches. See docs/deploying.md for the set-up.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  replicas: 1
  strategy:
    type: Recreate # A new pod needs the old pod's GPU and volume.
  selector:
    matchLabels: { app: headrace }
  template:
    metadata:
      labels: { app: headrace }
    spec:
      # This covers the pause in preStop, and --shutdown-timeout, which is 25 s by default.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: headrace
          image: registry.example/headrace:0.1.0 # Your own build of deploy/Dockerfile.
          args: [Qwen/Qwen3-8B, --max-queued-requests, "1024"]
          env:
            - name: HEADRACE_API_KEY
              valueFrom:
                secretKeyRef: { name: headrace, key: api-key }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: headrace, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { nvidia.com/gpu: 1 }
          # /live answers within seconds, also while the model downloads.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 5
            failureThreshold: 60
          # Not /health, which fails while Headrace replaces a worker and keeps its streams open.
          livenessProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12
          # New requests wait through a recovery, so the pod stays in the Service for a minute.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          # The pod leaves the Service before it starts to refuse requests.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: cache
          persistentVolumeClaim: { claimName: headrace-cache }
        - name: tmp
          emptyDir: {}
        # With several GPUs, NCCL needs more shared memory than a container's default of 64 MiB.
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
  labels: { app: headrace }
spec:
  selector: { app: headrace }
  ports:
    - { name: http, port: 8000, targetPort: http }
