# One active instance and one standby, each with its own journal. See docs/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pgsqueal
data:
  config.toml: |
    [postgres]
    url = "${POSTGRES_URL}"

    [[region]]
    name = "main"
    url = "${REDIS_URL}"

    [[table]]
    name = "operational_records"
    keys = ["record:{id}"]

    [journal]
    path = "/var/lib/pgsqueal/journal"
    max_size = "4GiB"

    [http]
    listen = "0.0.0.0:9470"
---
apiVersion: v1
kind: Service
metadata:
  name: pgsqueal
  labels: { app.kubernetes.io/name: pgsqueal }
spec:
  clusterIP: None
  # An instance that cannot reach PostgreSQL is not ready, and must still be able to say why.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: pgsqueal }
  ports:
    - { name: http, port: 9470, targetPort: http }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: pgsqueal
spec:
  serviceName: pgsqueal
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: pgsqueal }
  template:
    metadata:
      labels: { app.kubernetes.io/name: pgsqueal }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9470"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: { app.kubernetes.io/name: pgsqueal }
      containers:
        - name: pgsqueal
          # Build it from the Dockerfile and push it to your registry.
          image: pgsqueal:0.1.0
          args: [run]
          env:
            - { name: PGSQUEAL_CONFIG, value: /etc/pgsqueal/config.toml }
            - { name: PGSQUEAL_LOG_FORMAT, value: json }
          envFrom:
            - secretRef: { name: pgsqueal }
          ports:
            - { name: http, containerPort: 9470 }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            # One row is read whole, so the limit must exceed your largest row.
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/pgsqueal, readOnly: true }
            - { name: journal, mountPath: /var/lib/pgsqueal }
      volumes:
        - name: config
          configMap: { name: pgsqueal }
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pgsqueal
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: pgsqueal }
