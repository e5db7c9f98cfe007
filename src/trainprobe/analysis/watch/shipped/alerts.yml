# Prometheus alert rules for the metrics of `--serve`. Scrape every node under the job name `trainprobe`.
groups:
  - name: trainprobe
    rules:
      - alert: TrainprobeStraggler
        expr: |
          trainprobe_own_seconds - on (run) group_left quantile by (run) (0.4, trainprobe_own_seconds)
            > 0.2 * trainprobe_step_seconds + 0.01
          and trainprobe_running == 1
          unless on (run) trainprobe_capturing == 1
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.host }} is slow, and the others wait for it.
      - alert: TrainprobeSilentRank
        expr: trainprobe_silent_seconds > 5 and trainprobe_running == 1 unless trainprobe_capturing == 1
        labels: {severity: critical}
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.host }} is stopped or dead.
      - alert: TrainprobeStalledRank
        expr: |
          trainprobe_waiting_seconds == 0 and trainprobe_step_age_seconds > 60
          and trainprobe_step_age_seconds > 2 * trainprobe_step_seconds
          and on (run) trainprobe_waiting_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: The other ranks wait for rank {{ $labels.rank }} on {{ $labels.host }}.
      - alert: TrainprobeJobStalled
        expr: min by (run) (trainprobe_waiting_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: Every rank of {{ $labels.run }} waits in a collective.
      - alert: TrainprobeLostNode
        expr: up{job="trainprobe"} == 0 and on () max(trainprobe_running) == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, while other nodes train."
      - alert: TrainprobeSlowDown
        expr: |
          quantile by (run) (0.5, trainprobe_step_seconds) > 1.3 * quantile by (run) (0.5, trainprobe_usual_step_seconds)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The steps of {{ $labels.run }} take over 1.3 times their usual time.
      - alert: TrainprobeMonitorAlarm
        expr: delta(trainprobe_alarms[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A health rule has fired on rank {{ $labels.rank }}; `trainprobe monitor RUN` says which.
