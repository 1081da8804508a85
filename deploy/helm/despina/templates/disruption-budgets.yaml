{{- if .Values.disruptionBudget.enabled }}
{{- $components := list "triton" "proxy" "gateway" }}
{{- range untilStep 1 (include "despina.nodes" . | int) 1 }}
{{- $components = append $components (print "stage" .) }}
{{- end }}
{{- range $components }}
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
