{{- $own := .Values.gateway }}
{{- $gateway := dict "root" . "role" "gateway" "own" $own }}
{{- $head := include "shardline.head" . }}
# One name for every revision, so that an old pod that restarts amid a rollout does not bring the old models back.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-config
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
data:
  shardline.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
  labels:
    {{- include "shardline.gatewayLabels" . | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # The first pod is ready only when a model has been downloaded and loaded.
  progressDeadlineSeconds: 3600
  selector:
    matchLabels:
      {{- include "shardline.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shardline.gatewayLabels" . | nindent 8 }}
      {{- $checksum := list .Values.config .Values.secrets | toJson | sha256sum }}
      annotations: {{ merge (dict "checksum/config" $checksum) $own.annotations | toJson }}
    spec:
      {{- include "shardline.pod" $gateway | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.leaveSeconds $own.drainSeconds 15 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "shardline.gatewayLabels" . | nindent 14 }}
      containers:
        - {{- include "shardline.container" $gateway | nindent 10 }}
          args:
            - |
              listens() { (: < "/dev/tcp/$1/$2") 2> /dev/null; }
              ulimit -n 65536 || true
              echo "Waiting for the Ray head at {{ $head }}"
              until listens {{ $head }} 6379; do sleep 1; done
              # Ray needs a node on the host of each process that uses it.
              {{ include "shardline.rayStart" . }} \
                --address={{ $head }}:6379 --num-cpus=0 --num-gpus=0
              # A gateway whose node has gone would never hear of a change again, so it drains and is restarted.
              gateway=$BASHPID
              (while listens "$POD_IP" 6380; do sleep 5; done; kill "$gateway") &
              exec shardline serve --config /config/shardline.yaml --ray-address {{ $head }}:6379 \
                --host 0.0.0.0 --port 50051 --http-port 8000 --drain-seconds {{ $own.drainSeconds }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources: {{ toJson $own.resources }}
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div $own.startSeconds 2 }}
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $own.leaveSeconds | quote }}]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .Release.Name }}-gateway
  labels:
    {{- include "shardline.gatewayLabels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shardline.gatewayLabels" . | nindent 6 }}
