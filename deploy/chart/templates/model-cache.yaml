{{- $cache := .Values.modelCache }}
{{- if and $cache.size (not $cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-models
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $cache.accessMode }}]
  {{- with $cache.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ $cache.size | quote }}}
{{- end }}
