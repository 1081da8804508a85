{{- $it := list . "gateway" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  # It is not ready until a Triton is.
  progressDeadlineSeconds: {{ add .Values.triton.startupTimeout 120 }}
  {{- include "despina.deployment" $it | nindent 2 }}
      containers:
        - {{- include "despina.container" $it | nindent 10 }}
          args:
            - gateway
            - --config=/etc/despina/gateway.json
            - --host=0.0.0.0
            - --triton-url={{ include "despina.name" (list . "proxy") }}:8001
            - --behind-proxy
            - --shutdown-timeout={{ include "despina.text" .Values.shutdownTimeout }}
            {{- range .Values.gateway.args }}
            - {{ include "despina.string" . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            # It waits up to 4 seconds for a stuck replica.
            timeoutSeconds: 8
          # Not /health, since restarting the gateway would bring no Triton back.
          livenessProbe:
            tcpSocket: {port: http}
            initialDelaySeconds: 10
          {{- include "despina.linger" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/despina, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ include "despina.name" (list . "config") }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  type: {{ .Values.gateway.service.type }}
  sessionAffinity: {{ .Values.gateway.service.sessionAffinity }}
  selector: {{- include "despina.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.gateway.service.port }}, targetPort: http}
