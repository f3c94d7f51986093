# Example alerts on the metrics that paths.textfile turns on. Name this file under rule_files in
# prometheus.yml, and fit the thresholds to the site.
groups:
  - name: gpuhooks
    rules:
      - alert: GpuhooksGpuSick
        expr: gpuhooks_gpu_ailment_info{level="sick"} > 0
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is sick: {{ $labels.check }}"
          description: "Cure: {{ $labels.cure }}. `gpuhooks health` there gives the details."

      - alert: GpuhooksGpuDegraded
        expr: gpuhooks_gpu_ailment_info{level="degraded"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is degraded: {{ $labels.check }}"
          description: "Cure: {{ $labels.cure }}. `gpuhooks health` there gives the details."

      - alert: GpuhooksGpuDirty
        # Every change makes a GPU dirty for a moment.
        expr: gpuhooks_dirty_gpus > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has a GPU whose settings could not be put back"
          description: Run `gpuhooks recover` there. If that fails, drain the node and reset the GPU.

      - alert: GpuhooksSamplerStalled
        # The longest sampling interval is a minute.
        expr: >-
          gpuhooks_sampled_jobs > 0
          unless time() - gpuhooks_sampler_last_tick_timestamp_seconds < 180
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.node }} are not being sampled"
          description: See `gpuhooks status` there; `gpuhooks recover` starts the sampler again.

      - alert: GpuhooksHooksSlow
        expr: >-
          increase(gpuhooks_hook_duration_seconds_sum[30m])
          / increase(gpuhooks_hook_duration_seconds_count[30m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.hook }} on {{ $labels.node }} takes over 5 s on average"
          description: The driver may be stuck. Look for gpu_abandoned in the node's log.

      - alert: GpuhooksRefusingJobs
        expr: increase(gpuhooks_refusals_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has refused more than 10 jobs in 30 minutes"
          description: The job_refused lines in the node's log say why.

      - alert: GpuhooksCrashed
        expr: increase(gpuhooks_crashes_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "gpuhooks has met a bug of its own on {{ $labels.node }}"
          description: "`gpuhooks status` there names it, and the node's log has its traceback."

      - alert: GpuhooksArchiveBehind
        expr: gpuhooks_unarchived_records > 0 or gpuhooks_ledger_unsent > 0
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "Records or ledger lines have waited on {{ $labels.node }} for two hours"
          description: Run `gpuhooks doctor` there. Nothing is lost while they wait.

      - alert: GpuhooksJobIdle
        # A stalled sampler leaves its last readings behind.
        expr: >-
          max by (node, job_id) (gpuhooks_job_gpu_utilization_ratio) < 0.01
          and on (node) time() - gpuhooks_sampler_last_tick_timestamp_seconds < 180
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Job {{ $labels.job_id }} has left its GPUs on {{ $labels.node }} idle for an hour"
          description: "`gpuhooks report {{ $labels.job_id }}` shows what it is doing."
