# kubectl create secret generic vlm --from-literal=VLM_API_KEY=... && kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: vlm}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: vlm}
spec:
  replicas: 1
  strategy: {type: Recreate}  # the volume, and any card, has one user at a time
  selector:
    matchLabels: {app: vlm}
  template:
    metadata:
      labels: {app: vlm}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: vlm
          image: vlm:cpu  # your registry's
          args: [serve, smolvlm-256m, --log-format, json]
          envFrom:
            - secretRef: {name: vlm}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {cpu: "2", memory: 3Gi}  # for a card, add nvidia.com/gpu: 1 or huawei.com/Ascend910: 1
          securityContext: {allowPrivilegeEscalation: false}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: vlm}
---
apiVersion: v1
kind: Service
metadata: {name: vlm}
spec:
  selector: {app: vlm}
  ports:
    - {name: http, port: 8000, targetPort: http}
