apiVersion: v2
name: despina
description: Language models on CPUs, as Triton replicas behind HAProxy and an OpenAI-style gateway
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
