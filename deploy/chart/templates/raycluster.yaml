{{- if not .Values.workerGroups }}
{{- fail "Give at least one of workerGroups; deploy/values has examples." }}
{{- end }}
{{- $head := dict "root" . "role" "head" "own" .Values.head }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  # Otherwise a new image would reach the gateways alone, and they must run the same code as the ranks.
  upgradeStrategy: {type: Recreate}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {}
    template:
      metadata:
        {{- include "shardline.rayMetadata" $head | nindent 8 }}
      spec:
        {{- include "shardline.pod" $head | nindent 8 }}
        containers:
          - {{- include "shardline.container" $head | nindent 12 }}
            args:
              - |
                # Without this file, Ray asks cloud metadata addresses which cloud it is on.
                echo 'provider: {type: local}' > ~/ray_bootstrap_config.yaml
                ulimit -n 65536 || true
                exec {{ include "shardline.rayStart" . }} \
                  --head --port=6379 --include-dashboard=false --num-cpus=0 --num-gpus=0 --block
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources: {{ toJson .Values.head.resources }}
            {{- include "shardline.rayProbes" 6379 | nindent 12 }}
  workerGroupSpecs:
    {{- range $name, $given := .Values.workerGroups }}
    {{- range $key, $_ := $given }}
    {{- if not (hasKey $.Values.workerDefaults $key) }}
    {{- fail (printf "workerGroups.%s.%s is not a key of workerDefaults." $name $key) }}
    {{- end }}
    {{- end }}
    {{- $group := mergeOverwrite (deepCopy $.Values.workerDefaults) $given }}
    {{- $worker := dict "root" $ "role" "worker" "own" $group }}
    {{- if or (lt (int $group.cpus) 1) (ne (float64 (int $group.cpus)) (float64 $group.cpus)) }}
    {{- fail (printf "workerGroups.%s.cpus must be a whole number of cores." $name) }}
    {{- end }}
    {{- $limits := merge (dict "memory" $group.memory) $group.extraResources }}
    {{- if $group.gpus }}
    {{- $_ := set $limits "nvidia.com/gpu" $group.gpus }}
    {{- end }}
    - groupName: {{ $name | quote }}
      replicas: {{ $group.replicas }}
      minReplicas: {{ $group.replicas }}
      maxReplicas: {{ $group.replicas }}
      rayStartParams: {}
      template:
        metadata:
          {{- include "shardline.rayMetadata" $worker | nindent 10 }}
        spec:
          {{- include "shardline.pod" $worker | nindent 10 }}
          containers:
            - {{- include "shardline.container" $worker | nindent 14 }}
              args:
                - |
                  ulimit -n 65536 || true
                  exec {{ include "shardline.rayStart" $ }} \
                    --address={{ include "shardline.head" $ }}:6379 --num-cpus={{ $group.cpus }} --num-gpus={{ $group.gpus }} --block
              # No CPU limit: one throttled rank would stall the others.
              resources:
                requests: {cpu: {{ $group.cpus }}}
                limits: {{ toJson $limits }}
              {{- include "shardline.rayProbes" 6380 | nindent 14 }}
    {{- end }}
