# gpuhooks: who may set what on which GPUs, and what is recorded. See gpuhooks.yaml(5).
# As shipped, this records every GPU job and changes no GPU.
# Try an edit first:  gpuhooks explain --config FILE --partition gpu --gpu-clock 1320
version: 1

# observe: record only.  enforce: also apply the rules below.
# off: only undo what was applied, whatever the rules say.
mode: observe

# The commented values in this part are the defaults.
#deadline: 60s              # for each hook
#summary: always            # at the end of a job's output: always | findings | never
#ceiling: null              # the highest power limit, such as 80% or 560W; it holds in every mode
#kill_leftovers: false      # kill an ended job's processes that are still on its GPUs
#admin_group: null          # a group that may read everyone's records, and see all jobs in top

#accounting: {sacct: false} # true puts each job's summary into sacct, for reportseff

#paths:
#  archive: null            # a shared folder, so that report and top work on login nodes
#  spool: null              # /var/spool/gpuhooks
#  log: null                # /var/log/gpuhooks
#  ledger: null             # for `gpuhooks usage`; by default, a folder in the archive
#  textfile: null           # the folder of node_exporter's textfile collector
#  dcgm_mapping: null       # dcgm-exporter's job mapping folder

#capture:
#  interval: 1s
#  min_interval: 0.1s       # the fastest that a user may ask for with gpu-sample
#  devices: all             # or a filter's name
#  command_lines: false     # they can hold secrets
#  max_processes: 1000      # for each job and node; ended ones beyond that are summed by name
#  max_bytes: 256MiB        # for each job and node
#  gpm: true                # false leaves the SM activity counters to profilers
#  orphan_check: 5m         # with no process for this long, ask slurmctld if the job is gone

#host_energy:
#  enabled: true            # read the node's meter: Cray's counters, Grace's sensors or RAPL
#  acpi_with_gpus: null     # nodes whose ACPI power meter has the GPUs in it: all, or a host list
#  acpi_without_gpus: null  # and those whose meter leaves them out

#health:
#  drain: true              # in enforce mode, drain the node of a sick GPU
#  kernel_log: null         # /dev/kmsg, for the Xids between jobs; off reads none
#  checks: {}               # other levels, such as {pcie_width: sick}: sick | degraded | ignore
#  xids: {}                 # the same for Xids, such as {109: ignore}

#governor: {window: 5s}     # how long gpu-clock=auto measures each clock

#mps:
#  gres: true               # in enforce mode, start a daemon for jobs with --gres=mps
#  compute_mode: exclusive  # of the GPUs under such a daemon: exclusive | leave

#idle:                      # for jobs whose GPUs do no work
#  warn_after: null         # such as 30m
#  cancel_after: null       # such as 2h
#  warn_unused_after: null  # such as 30m, for a job that leaves most of its GPUs unused
#  exempt: []               # matches as in rules, such as [{partition: interactive}]

#usage:                     # for the cost and the CO2 of the energy
#  price_per_kwh: null      # such as 0.25, or {2025-01-01: 0.25, 2026-04-01: 0.31}
#  currency: null           # such as EUR
#  co2_g_per_kwh: null      # such as 200, or dated like the price

#retention:                 # for `gpuhooks prune`
#  max_age: 90d
#  max_size: 10GiB

# The rest is an example. `gpuhooks devices --clocks` shows this node's ids and valid values.
#filters:
#  a100: [{device-filter: ["0x20B010DE", "0x20B210DE"]}]
#  display: [{name: "*DGX Display*"}]

# A filter can also be a config in a mig-parted file:
#   sliced: {file: /etc/nvidia-mig-manager/config.yaml, config: all-1g.5gb}

# What a GPU goes back to after a job. Without an entry: what it had before the job.
#baseline:
#  - {devices: a100, power: 100%}

#profiles:
#  eco: {clock: 1005, power: 300}

# For each GPU of a job the first match wins. With no match, no setting can be requested.
#rules:
#  - match: {devices: display}
#    hide: true
#  - match: {node: "gpu[01-02]", partition: gpu, devices: a100}
#    mode: enforce          # two canary nodes
#    defaults: {profile: eco}
#    allow: {clock: [210, 1410], power: [150, 400], mps: true}
#  - match: {}
#    allow: {clock: true, power: [50%, 100%]}
