- name: Reconfigure Slurm
  ansible.builtin.command: scontrol reconfigure
  environment:
    SLURM_CONF: "{{ gpuhooks_slurm_conf }}"
  run_once: true
  changed_when: true
  when: gpuhooks_reconfigure | bool
