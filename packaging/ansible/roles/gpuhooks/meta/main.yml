galaxy_info:
  author: The authors of slurm-gpu-hooks
  description: Install, configure and enable slurm-gpu-hooks
  license: Apache-2.0
  min_ansible_version: "2.14"
dependencies: []
