{{- $nodes := include "despina.nodes" . | int }}
{{- if gt $nodes 1 }}
{{- if .Values.autoscaling.enabled }}
{{- fail "autoscaling would add decoders without their stages. Turn it off, or set triton.pipelineNodes to 1." }}
{{- end }}
{{- $master := include "despina.name" (list . "master") }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "despina.name" (list . "pipeline")) }}
apiVersion: v1
kind: Secret
metadata: {{- include "despina.metadata" (list . "pipeline") | nindent 2 }}
data:
  DESPINA_PIPELINE_SECRET: {{ dig "data" "DESPINA_PIPELINE_SECRET" (randAlphaNum 32 | b64enc) $earlier }}
---
# A free stage tries each Triton pod in turn, and joins the first that lacks it.
apiVersion: v1
kind: Service
metadata: {{- include "despina.metadata" (list . "master") | nindent 2 }}
spec:
  clusterIP: None
  # A Triton pod is ready only once its stages have joined.
  publishNotReadyAddresses: true
  selector: {{- include "despina.selector" (list . "triton") | nindent 4 }}
  ports:
    - {name: master, port: 29501, targetPort: master}
{{- range $node := untilStep 1 $nodes 1 }}
{{- $it := list $ (print "stage" $node) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $.Values.triton.replicas }}
  progressDeadlineSeconds: {{ add $.Values.triton.startupTimeout 120 }}
  {{- include "despina.deployment" $it | nindent 2 }}
      containers:
        - {{- include "despina.container" $it | nindent 10 }}
          args:
            {{- include "despina.serve" $ | nindent 12 }}
            - --node-rank={{ $node }}
            - --master-addr={{ $master }}
            {{- range $.Values.triton.args }}
            - {{ include "despina.string" . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 8001}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: {{ div $.Values.triton.startupTimeout 5 | max 1 }}
      {{- include "despina.volumes" $ | nindent 6 }}
{{- end }}
{{- end }}
