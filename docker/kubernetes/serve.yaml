# Scoring replicas. Each polls the run directory for the promoted snapshot.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidemill-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: tidemill-serve}
  template:
    metadata:
      labels: {app: tidemill-serve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: kernels, emptyDir: {}}
        - {name: temp, emptyDir: {}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: tidemill-serve}
      containers:
        - name: serve
          args: [serve, $(RUN_DIRECTORY)]
          image: tidemill:0.2.0
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /data}
            - {name: temp, mountPath: /tmp}
          envFrom:
            - configMapRef: {name: tidemill}
            - secretRef: {name: tidemill}
          env:
            - {name: TIDEMILL_SERVE__HOST, value: 0.0.0.0}
            - {name: TIDEMILL_SERVE__POLL_EVERY, value: 5s}
          ports:
            - {name: http, containerPort: 8456}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidemill-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tidemill-serve}
---
apiVersion: v1
kind: Service
metadata:
  name: tidemill-serve
spec:
  selector: {app: tidemill-serve}
  ports:
    - {name: http, port: 8456, targetPort: http}
