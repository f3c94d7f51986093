- name: Install from files
  ansible.builtin.include_tasks: files.yml
  when: gpuhooks_package_files | length > 0

- name: Install from the host's repositories
  ansible.builtin.package:
    name: "{{ gpuhooks_packages }}"
  when: gpuhooks_package_files | length == 0

# Under --check it may not be there yet.
- name: Look for the command
  ansible.builtin.stat:
    path: /usr/bin/gpuhooks
  register: gpuhooks_command

# With the archive in it, or this task and `enable` would undo each other at every run.
- name: Write the config
  ansible.builtin.copy:
    content: |
      # Written by Ansible. See gpuhooks.yaml(5).
      {{ {'version': 1} | combine(gpuhooks_config, gpuhooks_archive_key, recursive=true) | to_nice_yaml(indent=2, sort_keys=false) }}
    dest: "{{ gpuhooks_slurm_conf | dirname }}/gpuhooks.yaml"
    owner: root
    group: root
    mode: "0644"
    # Status 1 only says that a job of root's would be refused.
    validate: sh -c 'gpuhooks explain --simulate 1xh100 --config "$0"; test $? -le 1' %s
  vars:
    gpuhooks_archive_key: "{{ {'paths': {'archive': gpuhooks_archive}} if gpuhooks_archive else {} }}"
  when: gpuhooks_config | length > 0

# A config that the role writes has the last word on accounting.sacct.
- name: Enable the hooks
  ansible.builtin.command:
    argv: >-
      {{ ['/usr/bin/gpuhooks', 'enable', '--json', '--dry-run' if ansible_check_mode else '--yes']
         + (['--archive', gpuhooks_archive] if gpuhooks_archive else [])
         + (['--no-sacct'] if gpuhooks_config | length > 0 else [])
         + (['--hooks-dir', gpuhooks_hooks_dir] if gpuhooks_hooks_dir else []) }}
  environment:
    SLURM_CONF: "{{ gpuhooks_slurm_conf }}"
  check_mode: false
  register: gpuhooks_enabled
  changed_when: gpuhooks_enabled.rc == 0 and (gpuhooks_enabled.stdout | from_json).changed
  notify: Reconfigure Slurm
  when: gpuhooks_enable | bool and gpuhooks_command.stat.exists
