{{- if .Values.networkPolicy.enabled }}
# Each of Triton's ports is open only to those who need it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "despina.metadata" (list . "triton") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "despina.selector" (list . "triton") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "despina.selector" (list . "proxy") | nindent 14 }}
      ports: [{port: grpc}, {port: health}]
    {{- range untilStep 1 (include "despina.nodes" . | int) 1 }}
    - from:
        - podSelector:
            matchLabels: {{- include "despina.selector" (list $ (print "stage" .)) | nindent 14 }}
      ports: [{port: master}]
    {{- end }}
    {{- with and .Values.triton.exposeHttp .Values.networkPolicy.httpClients }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: health}{{ if $.Values.triton.exposeMetrics }}, {port: triton-metrics}{{ end }}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "despina.metadata" (list . "proxy") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "despina.selector" (list . "proxy") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "despina.selector" (list . "gateway") | nindent 14 }}
        {{- range .Values.networkPolicy.grpcClients }}
        - {{ toJson . }}
        {{- end }}
      ports: [{port: grpc}]
{{- range untilStep 1 (include "despina.nodes" . | int) 1 }}
{{- $it := list $ (print "stage" .) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "despina.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "despina.selector" (list $ "triton") | nindent 14 }}
      ports: [{port: grpc}]
{{- end }}
{{- end }}
