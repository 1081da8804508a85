{{- if .Values.disruptionBudget.enabled }}
{{- range list "triton" "proxy" "gateway" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "despina.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "despina.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
