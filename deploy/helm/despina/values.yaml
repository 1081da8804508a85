image:
  # Build the Dockerfile, and push it where the cluster can pull it.
  repository: ""
  # Empty: the chart's appVersion. Quote a tag such as "1.10", which YAML would read as 1.1.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Set at most one of the next three. With none, the default model is served.
# A hub id, or a path in /files: a GGUF file, a checkpoint or a Triton repository.
model: ""
# Several models, each as in --models-config: [{path: /files/my.gguf, id: chat}, {path: ORG/NAME}]
models: []
# A folder of model folders, such as /files.
modelsDir: ""
# Any volume, which Triton's pods see at /files: {persistentVolumeClaim: {claimName: my-models}}
files: {}

# Seconds that a stopping pod gives its requests.
shutdownTimeout: 30
clusterDomain: cluster.local

triton:
  # Unused with autoscaling.
  replicas: 2
  # The pods that divide each replica's layers among them. Each gets the values below. The chart
  # makes them a secret. With `helm template`, put a DESPINA_PIPELINE_SECRET in existingSecret.
  pipelineNodes: 1
  # Options for `despina serve`, as in a --config file, and as flags.
  config: {}
  args: []
  # A Secret of yours whose keys become variables, such as HF_TOKEN.
  existingSecret: ""
  # Threads follow the CPU limit, and the KV pool is at most a quarter of the memory limit.
  resources:
    limits: {cpu: 4, memory: 8Gi}
  sharedMemory: 1Gi
  # Open Triton's own HTTP API on port 8000, and its own metrics on 8002.
  exposeHttp: false
  exposeMetrics: false
  # Seconds for the first download and conversion.
  startupTimeout: 1800
  cache:
    # A ReadWriteMany claim. Empty: each pod downloads and converts the model itself.
    existingClaim: ""
    # It holds the download, the converted model and a packed copy of the weights.
    sizeLimit: 20Gi
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8003"
  # Keep to one CPU type, or a reply cannot move from one replica to another.
  nodeSelector: {}
  tolerations: []

proxy:
  # Proxies older than 3.0 do not agree on a conversation's replica.
  image: haproxy:3.0
  replicas: 2
  # A replica takes at most this percentage of the mean load.
  loadBound: 175
  # The most Triton pods, counting those that an update adds.
  maxReplicas: 64
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  # Options for `despina gateway`, as in a --config file, and as flags.
  config: {}
  args: []
  # A Secret of yours, as for Triton. Its DESPINA_API_KEY guards Triton's ports too.
  existingSecret: ""
  service:
    type: ClusterIP
    port: 8080
    # ClientIP keeps a client with the gateway that holds its stored responses.
    sessionAffinity: None
  resources:
    requests: {cpu: 500m, memory: 256Mi}
  podAnnotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8080"
  nodeSelector: {}
  tolerations: []

# Needs an adapter that serves the pods' despina_queue_depth as a custom metric.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Running plus waiting requests on one replica.
  targetQueueDepth: 12
  scaleDownAfter: 600

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # NetworkPolicy peers, besides the gateway, that may call Triton's gRPC through the proxy.
  grpcClients: []
  # With triton.exposeHttp, the peers that may call it.
  httpClients: []
  # Peers that may read the Triton pods' metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
