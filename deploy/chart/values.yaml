image:
  # Required: NAME:TAG of an image built from deploy/Dockerfile.
  name: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The file that `shardline serve --config` reads: models, limits and media.
config:
  models: []

# Groups of worker pods, by name. Each takes the keys of workerDefaults.
workerGroups: {}

workerDefaults:
  replicas: 1
  # Whole cores and GPUs, for each pod.
  cpus: 4
  gpus: 0
  # Includes what is written to /dev/shm.
  memory: 8Gi
  shm: 1Gi
  # Further limits, such as RDMA devices.
  extraResources: {}
  env: []
  annotations: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

head:
  resources:
    requests: {cpu: 500m, memory: 4Gi}
    limits: {memory: 4Gi}
  shm: 256Mi
  env: []
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

gateway:
  replicas: 2
  # How long a stopping pod goes on as usual, while the Service stops sending it connections.
  leaveSeconds: 5
  # How long its requests may then go on.
  drainSeconds: 120
  # How long a pod may take to open its port, which includes waiting for the head.
  startSeconds: 600
  resources:
    requests: {cpu: 2, memory: 6Gi}
    limits: {memory: 16Gi}
  shm: 1Gi
  env: []
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# For every pod, such as HF_ENDPOINT or HTTPS_PROXY.
env: []

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 8000
  annotations: {}

secrets:
  # A Secret of your own, with auth_token (Ray's), api_keys, and optionally admin_key and hf_token.
  existing: ""
  # Otherwise the chart makes one. Ray's token, and any key left empty, is generated once and kept.
  apiKeys: []
  adminKey: ""
  huggingFaceToken: ""

# Mounted at /models. With neither a size nor a claim, each pod downloads for itself.
modelCache:
  size: ""
  existingClaim: ""
  storageClassName: ""
  # A ReadWriteOnce claim goes to the workers alone, which must then share a node.
  accessMode: ReadWriteMany

networkPolicy:
  enabled: true
  # Who may reach the gateway's two ports, as NetworkPolicy peers. Empty means anyone.
  clients: []

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
