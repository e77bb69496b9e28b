# promtool test rules deploy/monitoring/rules_test.yaml
# In each test, the cluster `bad` is just past the alert's threshold, and the other clusters are just short of it.
rule_files: [rules.yaml]
evaluation_interval: 1m
group_eval_order: [moesaic-targets, moesaic-figures, moesaic-alerts]

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="moesaic-bad", instance="a"}', values: 0x10}
      - {series: 'up{job="moesaic-good", instance="a"}', values: 0x10}
      - {series: 'moesaic_ready{job="moesaic-good", instance="b"}', values: 1x10}
    promql_expr_test:
      - expr: &firing count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MoesaicDown", job="moesaic-bad"}', value: 1}]

  - name: errors
    interval: 1m
    input_series:
      - {series: 'moesaic_requests_total{job="bad", outcome="stop"}', values: 0+10000x20}
      - {series: 'moesaic_requests_total{job="bad", outcome="unavailable"}', values: 0+11x20}
      - {series: 'moesaic_requests_total{job="good", outcome="stop"}', values: 0+10000x20}
      - {series: 'moesaic_requests_total{job="good", outcome="error"}', values: 0+9x20}
      - {series: 'moesaic_requests_total{job="good", outcome="invalid"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="MoesaicErrors", job="bad"}', value: 1}]}

  - name: latency
    interval: 1m
    input_series:
      - {series: 'moesaic_ready{job="bad"}', values: 1x20}
      - {series: 'moesaic_time_to_first_token_seconds_bucket{job="bad", le="3.0"}', values: 0+100x20}
      - {series: 'moesaic_time_to_first_token_seconds_bucket{job="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'moesaic_ready{job="good"}', values: 1x20}
      - {series: 'moesaic_time_to_first_token_seconds_bucket{job="good", le="2.4"}', values: 0+100x20}
      - {series: 'moesaic_time_to_first_token_seconds_bucket{job="good", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="MoesaicSlow", job="bad"}', value: 1}]}

  - name: utilization
    interval: 15s
    input_series:
      - {series: 'moesaic_expert_busy_seconds_total{job="bad", worker="expert-0"}', values: 0+14.5x60}
      - {series: 'moesaic_kv_cache_usage_perc{job="bad"}', values: 0.96x60}
      - {series: 'moesaic_kv_cache_usage_perc{job="good"}', values: 0.94x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 8m, exp_samples: [{labels: '{alertname="MoesaicSaturated", job="bad"}', value: 2}]}

  - name: throughput
    interval: 1m
    input_series:
      - {series: 'moesaic_generation_tokens_total{job="bad"}', values: 0+100x10 1079+79x20}
      - {series: 'moesaic_prompt_tokens_total{job="bad"}', values: 0x31}
      - {series: 'moesaic_num_requests_waiting{job="bad"}', values: 5x31}
      - {series: 'moesaic_generation_tokens_total{job="good"}', values: 0+100x10 1081+81x20}
      - {series: 'moesaic_prompt_tokens_total{job="good"}', values: 0x31}
      - {series: 'moesaic_num_requests_waiting{job="good"}', values: 5x31}
      - {series: 'moesaic_generation_tokens_total{job="quiet"}', values: 0+100x10 1010+10x20}
      - {series: 'moesaic_prompt_tokens_total{job="quiet"}', values: 0x31}
      - {series: 'moesaic_num_requests_waiting{job="quiet"}', values: 0x31}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples: [{labels: '{alertname="MoesaicThroughputFell", job="bad"}', value: 1}]

  - name: holders
    interval: 1m
    input_series:
      - {series: 'moesaic_experts_without_holder{job="bad"}', values: 1x10}
      - {series: 'moesaic_experts_without_holder{job="mended"}', values: 0 0 0 0 0 384 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MoesaicExpertWithoutHolder", job="bad"}', value: 1}]

  - name: pools
    interval: 1m
    input_series:
      - {series: 'moesaic_autoscaler_active{job="bad"}', values: 1x20}
      - {series: 'moesaic_pool_wanted{job="bad", role="attention"}', values: 4x20}
      - {series: 'moesaic_pool_max{job="bad", role="attention"}', values: 4x20}
      - {series: 'moesaic_pool_wanted{job="bad", role="expert"}', values: 3x20}
      - {series: 'moesaic_pool_max{job="bad", role="expert"}', values: 4x20}
      - {series: 'moesaic_autoscaler_active{job="grouped"}', values: 1x20}
      - {series: 'moesaic_pool_wanted{job="grouped", role="attention"}', values: 4x20}
      - {series: 'moesaic_pool_max{job="grouped", role="attention"}', values: 4x20}
      - {series: 'moesaic_groups_wanted{job="grouped"}', values: 2x20}
      - {series: 'moesaic_groups_max{job="grouped"}', values: 3x20}
      - {series: 'moesaic_autoscaler_active{job="fixed"}', values: 0x20}
      - {series: 'moesaic_pool_wanted{job="fixed", role="attention"}', values: 4x20}
      - {series: 'moesaic_pool_max{job="fixed", role="attention"}', values: 4x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="MoesaicPoolAtMaximum", job="bad"}', value: 1}]
