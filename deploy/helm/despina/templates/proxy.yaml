{{- $it := list . "proxy" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "despina.metadata" $it | nindent 2 }}
data:
  haproxy.cfg: | {{- .Files.Get "files/haproxy.cfg" | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  {{- include "despina.deployment" $it | nindent 2 }}
      containers:
        - {{- include "despina.container" $it | nindent 10 }}
          env:
            - {name: PROXY_ADDRESS, value: ":8001"}
            # HAProxy uses no search domains.
            - name: REPLICAS_NAME
              value: {{ include "despina.name" (list . "triton") }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
            - {name: MAX_REPLICAS, value: {{ include "despina.string" .Values.proxy.maxReplicas }}}
            - {name: LOAD_BOUND, value: {{ include "despina.string" .Values.proxy.loadBound }}}
          ports:
            - {name: grpc, containerPort: 8001}
          readinessProbe:
            httpGet: {path: /ready, port: grpc}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: grpc}
          {{- include "despina.linger" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "despina.name" $it }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "despina.metadata" $it | nindent 2 }}
spec:
  # Each proxy has its own names for the replicas, so a gateway must keep to one.
  sessionAffinity: ClientIP
  selector: {{- include "despina.selector" $it | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc}
