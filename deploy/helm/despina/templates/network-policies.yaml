{{- if .Values.networkPolicy.enabled }}
# Triton has no API key. Its HTTP port, which can unload a model, is open to nobody.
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
