apiVersion: v1
kind: ConfigMap
metadata: {{- include "despina.metadata" (list . "config") | nindent 2 }}
data:
  triton.json: {{ .Values.triton.config | default dict | toJson | quote }}
  gateway.json: {{ .Values.gateway.config | default dict | toJson | quote }}
  {{- with .Values.models }}
  models.json: {{ dict "models" . | toJson | quote }}
  {{- end }}
