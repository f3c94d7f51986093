# .deb or .rpm files on the machine that runs Ansible. With none, gpuhooks_packages come from the
# host's repositories.
gpuhooks_package_files: []
gpuhooks_packages: [slurm-gpu-hooks]

# The keys of gpuhooks.yaml. With none, the role leaves that file to you and to `gpuhooks enable`.
gpuhooks_config: {}
gpuhooks_archive: ""
gpuhooks_hooks_dir: ""
gpuhooks_slurm_conf: /etc/slurm/slurm.conf

gpuhooks_enable: true
gpuhooks_reconfigure: true
