{{- $it := list . "triton" }}
{{- $hasStages := ne (include "despina.nodes" .) "1" }}
{{- $most := ternary .Values.autoscaling.maxReplicas .Values.triton.replicas .Values.autoscaling.enabled }}
{{- if ge (int $most) (int .Values.proxy.maxReplicas) }}
{{- fail "proxy.maxReplicas must be above the number of Triton replicas. Raise it." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.triton.replicas }}
  {{- end }}
  # The proxy finds a new pod through DNS, which may be cached for 30 seconds.
  minReadySeconds: 35
  progressDeadlineSeconds: {{ add .Values.triton.startupTimeout 120 }}
  {{- include "despina.deployment" $it | nindent 2 }}
      containers:
        - {{- include "despina.container" $it | nindent 10 }}
          args:
            {{- include "despina.serve" . | nindent 12 }}
            {{- if .Values.triton.exposeHttp }}
            - --triton-http-port=8000
            {{- end }}
            {{- if .Values.triton.exposeMetrics }}
            - --triton-metrics-port=8002
            {{- end }}
            - --health-port=8003
            {{- if $hasStages }}
            - --master-addr=0.0.0.0
            {{- end }}
            {{- range .Values.triton.args }}
            - {{ include "despina.string" . }}
            {{- end }}
          ports:
            {{- if .Values.triton.exposeHttp }}
            - {name: http, containerPort: 8000}
            {{- end }}
            - {name: grpc, containerPort: 8001}
            {{- if .Values.triton.exposeMetrics }}
            - {name: triton-metrics, containerPort: 8002}
            {{- end }}
            - {name: health, containerPort: 8003}
            {{- if $hasStages }}
            - {name: master, containerPort: 29501}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            failureThreshold: {{ div .Values.triton.startupTimeout 5 | max 1 }}
          readinessProbe:
            httpGet: {path: /health, port: health}
            periodSeconds: 5
            timeoutSeconds: 4
          # The launcher restarts a dead or stuck Triton itself, so only the launcher is probed.
          livenessProbe:
            tcpSocket: {port: health}
            timeoutSeconds: 4
      {{- include "despina.volumes" . | nindent 6 }}
---
# Headless, so that its name has an address for each ready pod.
apiVersion: v1
kind: Service
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "despina.selector" $it | nindent 4 }}
  ports:
    {{- if .Values.triton.exposeHttp }}
    - {name: http, port: 8000, targetPort: http}
    {{- end }}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: health, port: 8003, targetPort: health}
