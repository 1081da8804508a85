{{- if .Values.networkPolicy.enabled }}
# Triton has no API key, so each of its ports is open only to those who need it.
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
    {{- with and .Values.triton.exposeHttp .Values.networkPolicy.httpClients }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: triton-metrics}, {port: health}]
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
{{- end }}
