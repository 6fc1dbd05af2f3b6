# A small model on two CPU ranks.
config:
  models:
    - name: smolvlm
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      device: cpu
      tp: 2
      cores_per_rank: 1

workerGroups:
  cpu: {cpus: 2, memory: 6Gi}

head:
  resources:
    requests: {cpu: 250m, memory: 2Gi}

gateway:
  replicas: 1
  resources:
    requests: {cpu: 500m, memory: 2Gi}
