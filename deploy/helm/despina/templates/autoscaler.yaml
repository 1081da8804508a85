{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "despina.metadata" (list . "triton") | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "despina.name" (list . "triton") }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  # Not CPU use, which one request is enough to fill.
  metrics:
    - type: Pods
      pods:
        metric: {name: despina_queue_depth}
        target: {type: AverageValue, averageValue: {{ include "despina.string" .Values.autoscaling.targetQueueDepth }}}
  behavior:
    # A replica that goes takes its prefix cache with it.
    scaleDown:
      stabilizationWindowSeconds: {{ include "despina.text" .Values.autoscaling.scaleDownAfter }}
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
