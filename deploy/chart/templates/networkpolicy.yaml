{{- if .Values.networkPolicy.enabled }}
# Ray, the collectives and the links to rank 0 use ephemeral ports, so the release's pods may reach any of each other's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-internal
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardline.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "shardline.labels" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-clients
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shardline.gatewayLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 50051}, {port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
