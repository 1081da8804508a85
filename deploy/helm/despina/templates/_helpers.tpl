{{/* A scalar as it was written. Helm reads 20261225 as a float, and would print 2.0261225e+07. */}}
{{- define "despina.text" -}}
{{- if not (kindIs "float64" .) }}
{{- if not (kindIs "invalid" .) }}{{ . }}{{ end }}
{{- else if ge . 9007199254740992.0 }}
{{- fail (printf "The number %v has too many digits for Helm to keep. Put it in quotes." .) }}
{{- else }}{{ toJson . }}
{{- end }}
{{- end }}

{{- define "despina.string" -}}
{{ include "despina.text" . | quote }}
{{- end }}

{{/* A map whose values Kubernetes wants as strings. */}}
{{- define "despina.strings" -}}
{{- $strings := dict }}
{{- range $key, $value := . }}{{ $_ := set $strings $key (include "despina.text" $value) }}{{ end }}
{{- toJson $strings }}
{{- end }}

{{/* The pods that one replica of the model takes. */}}
{{- define "despina.nodes" -}}
{{ .Values.triton.pipelineNodes | default 1 | int }}
{{- end }}

{{/* What every node of a replica is started with. */}}
{{- define "despina.serve" -}}
{{- $nodes := include "despina.nodes" . -}}
- serve
{{- if gt (list .Values.model .Values.models .Values.modelsDir | compact | len) 1 }}
{{- fail "Set only one of model, models and modelsDir." }}
{{- end }}
{{- with .Values.model }}
- {{ include "despina.string" . }}
{{- end }}
{{- if .Values.models }}
- --models-config=/etc/despina/models.json
{{- end }}
{{- with .Values.modelsDir }}
- {{ print "--models-dir=" . | quote }}
{{- end }}
- --config=/etc/despina/triton.json
- --headless
- --triton-host=0.0.0.0
- --shutdown-timeout={{ include "despina.text" .Values.shutdownTimeout }}
{{- if ne $nodes "1" }}
- --pipeline-parallel-size={{ $nodes }}
- --nnodes={{ $nodes }}
- --load-timeout={{ include "despina.text" .Values.triton.startupTimeout }}
{{- end }}
{{- end }}

{{/* The end of the spec of a pod that runs Triton. */}}
{{- define "despina.volumes" -}}
{{ "    " }}volumeMounts:
      - {name: cache, mountPath: /cache}
      - {name: shared-memory, mountPath: /dev/shm}
      - {name: config, mountPath: /etc/despina, readOnly: true}
      {{- if .Values.files }}
      - {name: files, mountPath: /files, readOnly: true}
      {{- end }}
volumes:
  - {name: config, configMap: {name: {{ include "despina.name" (list . "config") }}}}
  {{- with .Values.files }}
  - {{ merge (dict "name" "files") . | toJson }}
  {{- end }}
  - name: cache
    {{- with .Values.triton.cache.existingClaim }}
    persistentVolumeClaim: {claimName: {{ include "despina.string" . }}}
    {{- else }}
    emptyDir: {sizeLimit: {{ include "despina.string" .Values.triton.cache.sizeLimit }}}
    {{- end }}
  - name: shared-memory
    emptyDir: {medium: Memory, sizeLimit: {{ include "despina.string" .Values.triton.sharedMemory }}}
# The pause container then reaps what a restarted Triton leaves.
shareProcessNamespace: true
{{- end }}

{{/* Each of the rest takes (list $ COMPONENT), which is triton, proxy, gateway or stageN. */}}

{{/* The key of its values. A stage has Triton's. */}}
{{- define "despina.values" -}}
{{ regexReplaceAll "^stage[0-9]+$" (last .) "triton" }}
{{- end }}

{{/* Unlike a release's name, a Service's cannot hold a dot or begin with a digit. */}}
{{- define "despina.name" -}}
{{- $release := (first .).Release.Name | replace "." "-" }}
{{- regexReplaceAll "^[0-9]" $release "despina-${0}" | trunc 54 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "despina.selector" -}}
app.kubernetes.io/name: despina
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "despina.metadata" -}}
name: {{ include "despina.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "despina.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* A Deployment's spec, up to its containers. */}}
{{- define "despina.deployment" -}}
{{- $root := first . }}
{{- $key := include "despina.values" . }}
{{- $own := get $root.Values $key -}}
strategy:
  {{- if and (eq $key "triton") (ne (include "despina.nodes" $root) "1") }}
  # A new pod would wait for ever: the old ones have each other, and may be of another release.
  type: Recreate
  {{- else }}
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
selector:
  matchLabels: {{- include "despina.selector" . | nindent 4 }}
template:
  metadata:
    labels: {{- include "despina.selector" . | nindent 6 }}
    annotations:
      {{- if eq (last .) "proxy" }}
      checksum/config: {{ $root.Files.Get "files/haproxy.cfg" | sha256sum | quote }}
      {{- else }}
      checksum/config: {{ list $own.config (and (eq $key "triton") $root.Values.models) | toJson | sha256sum | quote }}
      {{- end }}
      {{- range $name, $value := $own.podAnnotations }}
      {{- /* A stage has no metrics to scrape. */}}
      {{- if or (eq $key (last $)) (not (hasPrefix "prometheus.io/" $name)) }}
      {{ quote $name }}: {{ include "despina.string" $value }}
      {{- end }}
      {{- end }}
  spec:
    automountServiceAccountToken: false
    # A Service's variables could be taken for Despina's options.
    enableServiceLinks: false
    terminationGracePeriodSeconds: {{ add $root.Values.shutdownTimeout 20 }}
    imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
    nodeSelector: {{ include "despina.strings" $own.nodeSelector }}
    tolerations: {{ toJson $own.tolerations }}
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "despina.selector" . | nindent 12 }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      fsGroup: 10001
      seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "despina.container" -}}
{{- $root := first . }}
{{- $own := get $root.Values (include "despina.values" .) }}
{{- $image := $root.Values.image -}}
name: {{ last . }}
{{- if eq (last .) "proxy" }}
image: {{ $root.Values.proxy.image | quote }}
{{- else }}
{{- $repository := required "Set image.repository to where you have pushed Despina's image." $image.repository }}
image: "{{ $repository }}:{{ include "despina.text" $image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
{{- $isTriton := ne (last .) "gateway" }}
{{- $hasStages := and $isTriton (ne (include "despina.nodes" $root) "1") }}
{{- if or $hasStages $own.existingSecret }}
envFrom:
  {{- if $hasStages }}
  - secretRef: {name: {{ include "despina.name" (list $root "pipeline") }}}
  {{- end }}
  {{- with $own.existingSecret }}
  - secretRef: {name: {{ include "despina.string" . }}}
  {{- end }}
{{- end }}
{{- with and $isTriton $root.Values.gateway.existingSecret }}
env:
  - name: DESPINA_API_KEY
    valueFrom:
      secretKeyRef: {name: {{ include "despina.string" . }}, key: DESPINA_API_KEY, optional: true}
{{- end }}
{{- end }}
resources: {{ toJson $own.resources }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Requests keep coming until every node has seen the pod leave its Service. */}}
{{- define "despina.linger" -}}
lifecycle:
  preStop:
    exec: {command: [sleep, "5"]}
{{- end }}
