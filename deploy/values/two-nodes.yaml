# Two nodes with eight GPUs of 80 GB each: one replica, with a pipeline stage on each node.
config:
  models:
    - name: qwen3-vl
      model: Qwen/Qwen3-VL-235B-A22B-Instruct
      device: cuda
      tp: 8
      pp: 2

workerGroups:
  gpu: {replicas: 2, gpus: 8, cpus: 32, memory: 512Gi, shm: 16Gi}

# Needs a storage class that offers ReadWriteMany.
modelCache:
  size: 1Ti
