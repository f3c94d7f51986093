- name: Copy the packages
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: /var/cache/gpuhooks/
    directory_mode: "0755"
    mode: "0644"
  loop: "{{ gpuhooks_package_files }}"
  register: gpuhooks_copied

# All in one call, since the analysis package needs the main one of its own release.
- name: Install the copied packages
  when: not (ansible_check_mode and gpuhooks_copied is changed)
  vars:
    gpuhooks_copies: "{{ gpuhooks_package_files | map('basename') | map('regex_replace', '^', '/var/cache/gpuhooks/') | list }}"
  block:
    # The apt module judges each file alone, and so refuses one that needs another of them.
    - name: Install with apt
      ansible.builtin.command:
        argv: >-
          {{ ['apt-get', 'install', '--simulate' if ansible_check_mode else '--yes', '--no-remove',
              '-o', 'DPkg::Lock::Timeout=60', '-o', 'DPkg::Options::=--force-confold'] + gpuhooks_copies }}
      environment:
        DEBIAN_FRONTEND: noninteractive
        LC_ALL: C
      check_mode: false
      register: gpuhooks_apt
      changed_when: gpuhooks_apt.stdout is not search('(?m)^0 upgraded, 0 newly installed, 0 to remove')
      when: gpuhooks_copies[0].endswith('.deb')

    - name: Install with dnf
      ansible.builtin.dnf:
        name: "{{ gpuhooks_copies }}"
        disable_gpg_check: true  # the files are the admin's own build
      when: not gpuhooks_copies[0].endswith('.deb')
