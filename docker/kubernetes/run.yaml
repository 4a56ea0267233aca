# A run and its standby. Both pods start as standbys and one takes the run, so a restarted pod never displaces the other.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidemill-run
spec:
  replicas: 2
  selector:
    matchLabels: {app: tidemill-run}
  template:
    metadata:
      labels: {app: tidemill-run}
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
            matchLabels: {app: tidemill-run}
      terminationGracePeriodSeconds: 60
      initContainers:
        # Fills the kernel cache, so that a takeover does not wait for the learner to compile.
        - name: compile
          args: [replay, /opt/tidemill/replay_data/flights.parquet, --label, label, --out, /tmp/warm-up]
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
      containers:
        - name: run
          args: [run, --standby, --brokers, $(BROKERS), --topic, $(TOPIC), --out, $(RUN_DIRECTORY)]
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
            - {name: TIDEMILL_MONITOR__HOST, value: 0.0.0.0}
            - {name: TIDEMILL_MONITOR__PORT, value: "8455"}
          ports:
            - {name: http, containerPort: 8455}
          # There is no readiness probe: a standby is never ready, which would block a rolling update.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tidemill-run
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tidemill-run}
---
# Headless, so that Prometheus scrapes each pod.
apiVersion: v1
kind: Service
metadata:
  name: tidemill-run
spec:
  clusterIP: None
  selector: {app: tidemill-run}
  ports:
    - {name: http, port: 8455, targetPort: http}
