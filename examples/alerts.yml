# Prometheus alert rules for `nvres metrics` or `nvres collector --metrics`, scraped as the job "nvres".
# grafana.json is a dashboard for the same metrics.
# Check changes with: promtool check rules examples/alerts.yml
groups:
  - name: nvres
    rules:
      - alert: TrainingJobHung
        expr: nvres_job_state{state="hung"} == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.training_job }} stands still"
          action: "nvres stacks {{ $labels.run }}"

      - alert: TrainingJobFailed
        expr: nvres_job_state{state="failed"} == 1
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.training_job }} has failed"
          action: "nvres report {{ $labels.run }}"

      - alert: TrainingJobKeepsRestarting
        expr: sum without (cause) (increase(nvres_restarts_total{cause!="operator"}[30m])) >= 3
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.training_job }} restarted three times or more in half an hour"
          action: "nvres report {{ $labels.run }}"

      - alert: TrainingJobStuckRestarting
        expr: nvres_job_state{state="restarting"} == 1
        for: 15m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.training_job }} has been restarting for a quarter of an hour"
          action: "nvres events {{ $labels.run }}"

      - alert: TrainingNumbersWrong
        expr: nvres_findings{kind=~"bad_numbers|diverged"} > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.training_job }} trains on wrong numbers ({{ $labels.kind }})"
          action: "nvres explain {{ $labels.run }}"

      - alert: TrainingMemoryGrows
        expr: nvres_findings{kind="memory_growth"} > 0
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "The memory of {{ $labels.training_job }} keeps growing"
          action: "nvres explain {{ $labels.run }}"

      - alert: TrainingJobSlowedDown
        expr: nvres_finding_cost_ratio{kind=~"job_slowdown|stall"} > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.training_job }} loses {{ $value | humanizePercentage }} of each step ({{ $labels.kind }})"
          action: "nvres explain {{ $labels.run }}"

      - alert: TrainingStraggler
        expr: nvres_finding_cost_ratio{kind=~"slow_rank|slow_input"} > 0.1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A straggler costs {{ $labels.training_job }} {{ $value | humanizePercentage }} of each step"
          action: "nvres top {{ $labels.run }}"

      - alert: TrainingRankUnhealthy
        expr: nvres_findings{kind="unhealthy"} > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "A health check fails in {{ $labels.training_job }}"
          action: "nvres status {{ $labels.run }}"

      - alert: TrainingJobUnheard
        expr: >
          time() - nvres_job_snapshot_timestamp_seconds > 120
          unless on (run) nvres_job_state{state=~"finished|failed"} == 1
        labels: {severity: page}
        annotations:
          summary: "Nothing is heard of {{ $labels.training_job }}, whose nodes may all be gone"
          action: "nvres status {{ $labels.run }}"

      - alert: NvresCollectorDown
        expr: up{job="nvres"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "nvres at {{ $labels.instance }} is down; if that is a collector, its jobs cannot restart"
          action: "Start it again on the same host and port"
