# One node with eight GPUs of 80 GB: two replicas of four ranks.
config:
  models:
    - name: qwen3-vl
      model: Qwen/Qwen3-VL-32B-Instruct
      device: cuda
      tp: 4
      replicas: 2

workerGroups:
  gpu: {gpus: 8, cpus: 32, memory: 256Gi, shm: 16Gi}

modelCache:
  size: 200Gi
  accessMode: ReadWriteOnce
