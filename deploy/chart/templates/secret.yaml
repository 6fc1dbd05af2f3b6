{{- if not .Values.secrets.existing }}
{{- $name := include "shardline.secret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $given := dict "auth_token" "" "api_keys" (join "," .Values.secrets.apiKeys) "admin_key" .Values.secrets.adminKey }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
data:
  {{- range $key, $value := $given }}
  {{ $key }}: {{ toString $value | b64enc | default (get $kept $key) | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secrets.huggingFaceToken }}
  hf_token: {{ b64enc . | quote }}
  {{- end }}
{{- end }}
