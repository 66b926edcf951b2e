# Alert rules for Prometheus. docs/monitoring.md has the job that scrapes the coordinator.
groups:
  - name: tensorherd
    rules:
      - alert: TensorherdHasNoLeader
        expr: absent(up{job="tensorherd"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No coordinator answers a scrape.}
      - alert: TensorherdWorkerDown
        expr: tensorherd_node_up == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} sends no heartbeats."}
      - alert: TensorherdDeploymentUnwell
        expr: max by (deployment) (tensorherd_deployment_state{state=~"degraded|failed"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.deployment }} is degraded or has failed; `tensorherd status` says why."}
      - alert: TensorherdBreakerOpen
        expr: tensorherd_breaker_open == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A replica of {{ $labels.deployment }} keeps failing requests."}
      - alert: TensorherdRequestsFail
        expr: |
          sum by (deployment) (rate(tensorherd_requests_total{outcome=~"Unavailable|TensorherdError"}[5m]))
            / sum by (deployment) (rate(tensorherd_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.deployment }} fail."}
      - alert: TensorherdQueueDoesNotDrain
        expr: min_over_time(tensorherd_requests_waiting[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests always wait for {{ $labels.deployment }}; add a replica."}
      - alert: TensorherdKvCacheTooSmall
        expr: rate(tensorherd_preemptions_total[10m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.deployment }} recomputes answers for lack of pages; raise --kv-tokens."}
      - alert: TensorherdSlowFirstToken
        expr: histogram_quantile(0.9, rate(tensorherd_time_to_first_token_seconds_bucket[10m])) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One caller in ten waits over a minute for {{ $labels.deployment }}."}
      - alert: TensorherdStoreNearlyFull
        expr: tensorherd_store_promised_bytes > 0.9 * tensorherd_store_budget_bytes
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Copies fill the disk budget of {{ $labels.node }}; remove versions, or raise --disk."}
      - alert: TensorherdDamagedChunks
        expr: increase(tensorherd_store_damaged_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} has found damaged chunks; check its disk."}
