# Recording rules and alerts. Each alert compares one recorded value with a threshold. Counters are summed over a
# cluster's routers. Values that come from the controller are the same at every router, so the rules take their max.
groups:
  - name: moesaic-targets  # set these latency targets, in seconds, for your service
    rules:
      - record: job:moesaic_latency_target:seconds
        labels: {latency: first_token}
        expr: 2 * group by (job) (moesaic_ready)
      - record: job:moesaic_latency_target:seconds
        labels: {latency: between_tokens}
        expr: 0.25 * group by (job) (moesaic_ready)

  - name: moesaic-figures
    rules:
      - record: job:moesaic_errors:ratio_rate5m  # refused and cancelled requests are not errors
        expr: |
          sum by (job) (rate(moesaic_requests_total{outcome=~"error|unavailable"}[5m]))
            / sum by (job) (rate(moesaic_requests_total[5m]))
      - record: deployment:moesaic_errors:ratio_rate5m
        expr: |
          sum by (job, deployment) (rate(moesaic_deployment_requests_total{outcome=~"error|unavailable"}[5m]))
            / sum by (job, deployment) (rate(moesaic_deployment_requests_total[5m]))
      - record: job:moesaic_queue_full:ratio_rate5m
        expr: |
          sum by (job) (rate(moesaic_refusals_total{cause="queue_full"}[5m]))
            / sum by (job) (rate(moesaic_requests_total[5m]))
      - record: job:moesaic_latency:p99_5m
        labels: {latency: first_token}
        expr: histogram_quantile(0.99, sum by (job, le) (rate(moesaic_time_to_first_token_seconds_bucket[5m])))
      - record: job:moesaic_latency:p99_5m
        labels: {latency: between_tokens}
        expr: histogram_quantile(0.99, sum by (job, le) (rate(moesaic_inter_token_latency_seconds_bucket[5m])))
      - record: job:moesaic_utilization:ratio
        labels: {resource: kv_cache}
        expr: max by (job) (moesaic_deployment_kv_cache_usage)
      - record: job:moesaic_utilization:ratio
        labels: {resource: experts}
        expr: avg by (job) (rate(moesaic_expert_busy_seconds_total[1m]))
      - record: job:moesaic_utilization:ratio
        labels: {resource: gpus}
        expr: avg by (job) (moesaic_gpu_utilization)
      - record: job:moesaic_tokens:rate5m
        expr: sum by (job) (rate(moesaic_prompt_tokens_total[5m]) + rate(moesaic_generation_tokens_total[5m]))
      - record: job:moesaic_tokens:of_peak
        expr: job:moesaic_tokens:rate5m / max_over_time(job:moesaic_tokens:rate5m[6h])
      - record: deployment:moesaic_groups:of_max  # 1 for a deployment without groups
        expr: |
          max by (job, deployment) (moesaic_deployment_groups_wanted / moesaic_deployment_groups_max)
            or group by (job, deployment) (moesaic_deployment_pool_max)
      - record: deployment:moesaic_pool:of_max  # recorded only while the autoscaler is active
        expr: |
          max by (job, deployment, role) (moesaic_deployment_pool_wanted / moesaic_deployment_pool_max)
            * on (job, deployment) group_left deployment:moesaic_groups:of_max
            and on (job, deployment) max by (job, deployment) (moesaic_deployment_autoscaler_active) == 1
      - record: deployment:moesaic_workers_lost:increase15m
        expr: |
          round(sum by (job, deployment) (
            max by (job, deployment, role) (increase(moesaic_deployment_pool_lost_total[15m]))))

  - name: moesaic-alerts
    rules:
      - alert: MoesaicDown
        expr: max by (job) (moesaic_ready or 0 * up{job=~"moesaic.*"}) < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router can produce a token.
      - alert: MoesaicErrors
        expr: job:moesaic_errors:ratio_rate5m > 0.001
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 0.1% of requests fail.
      - alert: MoesaicDeploymentDown
        expr: |
          max by (job, deployment) (moesaic_deployment_ready) < 1
            and max by (job, deployment) (moesaic_deployment_share) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The deployment {{ $labels.deployment }} has a share of the requests, and cannot produce a token.
      - alert: MoesaicDeploymentErrors
        expr: deployment:moesaic_errors:ratio_rate5m > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests to {{ $labels.deployment }} fail.
      - alert: MoesaicQueueFull
        expr: job:moesaic_queue_full:ratio_rate5m > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are refused because the queue is full.
      - alert: MoesaicLosingWorkers
        expr: deployment:moesaic_workers_lost:increase15m >= 3
        labels: {severity: warning}
        annotations:
          summary: The deployment {{ $labels.deployment }} has lost {{ $value }} workers in 15 minutes. The status page says why.
      - alert: MoesaicSlow
        expr: job:moesaic_latency:p99_5m / job:moesaic_latency_target:seconds > 1.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The p99 of {{ $labels.latency }} is more than 20% over its target.
      - alert: MoesaicSaturated
        expr: job:moesaic_utilization:ratio > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The use of {{ $labels.resource }} is above 95%.
      - alert: MoesaicThroughputFell
        expr: job:moesaic_tokens:of_peak < 0.8 and on (job) max by (job) (moesaic_num_requests_waiting) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests queue, and throughput is under 80% of its peak of the last six hours.
      - alert: MoesaicExpertWithoutHolder
        expr: max by (job, deployment) (moesaic_deployment_experts_without_holder) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker of {{ $labels.deployment }} holds some experts, so each use reads them from the checkpoint.
      - alert: MoesaicPoolAtMaximum
        expr: deployment:moesaic_pool:of_max >= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} pool of {{ $labels.deployment }} may grow no further.
