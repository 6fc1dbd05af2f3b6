{{/* Without the chart's version, since any change to a Ray pod's template restarts the cluster. */}}
{{- define "shardline.labels" -}}
app.kubernetes.io/part-of: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "shardline.gatewayLabels" -}}
{{ include "shardline.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "shardline.secret" -}}
{{ .Values.secrets.existing | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{/* The Service that KubeRay makes for the head. */}}
{{- define "shardline.head" -}}
{{ .Release.Name }}-head-svc
{{- end }}

{{/* Starts a Ray node. Its object store is small, since tensors never pass through Ray. */}}
{{- define "shardline.rayStart" -}}
ray start --node-ip-address="$POD_IP" --node-manager-port=6380 --object-store-memory=134217728
{{- end }}

{{/* What all pods share. Takes root, role (head, worker or gateway) and own, that role's values. */}}
{{- define "shardline.pod" -}}
{{- $cache := .root.Values.modelCache -}}
automountServiceAccountToken: false
enableServiceLinks: false
# Process 1 is then the pause container, which reaps Ray's orphans.
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := pick .own "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: home, emptyDir: {}}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ .own.shm | quote }}}}
  {{- if ne .role "head" }}
  - name: models
    {{- if and (or $cache.size $cache.existingClaim) (or (eq .role "worker") (hasSuffix "Many" $cache.accessMode)) }}
    persistentVolumeClaim:
      claimName: {{ $cache.existingClaim | default (printf "%s-models" .root.Release.Name) | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- end }}
  {{- if eq .role "gateway" }}
  - {name: config, configMap: {name: {{ .root.Release.Name }}-config}}
  {{- end }}
{{- end }}

{{/* What all containers share. Takes the same. */}}
{{- define "shardline.container" -}}
{{- $secret := include "shardline.secret" .root | quote -}}
name: {{ .role }}
image: {{ required "Set image.name to an image built from deploy/Dockerfile." .root.Values.image.name | quote }}
imagePullPolicy: {{ .root.Values.image.pullPolicy }}
command: [bash, -ec]
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: home, mountPath: /home/shardline}
  - {name: shm, mountPath: /dev/shm}
  {{- if ne .role "head" }}
  - {name: models, mountPath: /models}
  {{- end }}
  {{- if eq .role "gateway" }}
  - {name: config, mountPath: /config, readOnly: true}
  {{- end }}
env:
  - {name: HOME, value: /home/shardline}
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  - {name: RAY_AUTH_MODE, value: token}
  - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: auth_token}}}
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: RAY_enable_metrics_collection, value: "false"}
  - {name: RAY_enable_worker_prestart, value: "false"}
  - {name: RAY_worker_niceness, value: "0"}
  {{- if ne .role "head" }}
  - {name: HF_HOME, value: /models/huggingface}
  - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: hf_token, optional: true}}}
  {{- end }}
  {{- if eq .role "gateway" }}
  - {name: SHARDLINE_API_KEYS, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: api_keys}}}
  - {name: SHARDLINE_ADMIN_KEY, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: admin_key, optional: true}}}
  {{- end }}
  {{- range concat .root.Values.env .own.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "shardline.rayMetadata" -}}
labels:
  {{- include "shardline.labels" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .role }}
annotations: {{ merge (dict "ray.io/overwrite-container-cmd" "true") .own.annotations | toJson }}
{{- end }}

{{/* Takes a port. KubeRay's own probes ask Ray's dashboard agent, which the image does not have. */}}
{{- define "shardline.rayProbes" -}}
startupProbe: {tcpSocket: {port: {{ . }}}, periodSeconds: 2, failureThreshold: 150}
readinessProbe: {tcpSocket: {port: {{ . }}}, periodSeconds: 5, timeoutSeconds: 5}
livenessProbe: {tcpSocket: {port: {{ . }}}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}
