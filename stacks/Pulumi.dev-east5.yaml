# A Ray head and one spot slice on Google Cloud. First: pulumi config set gcp:project YOUR_PROJECT
config:
  gcp:zone: us-east5-a
  # Exact versions, so that a slice added next year still matches this head.
  tpustack:python:
    version: 3.12.12
    packages: ["jax[tpu]==0.10.2"]
  tpustack:ray:
    version: 2.61.0
    head: {machineType: n2-standard-8}
  tpustack:slices:
    dev: {type: v6e-16, capacity: spot, queueDeadline: 12h}
