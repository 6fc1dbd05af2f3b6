apiVersion: v2
name: shardline
description: A tensor-parallel serving cluster for multimodal models
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
