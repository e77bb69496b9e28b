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

  - name: a deployment that is down
    interval: 1m
    input_series:
      - {series: 'moesaic_deployment_ready{job="bad", deployment="m@2"}', values: 0x10}
      - {series: 'moesaic_deployment_share{job="bad", deployment="m@2"}', values: 0.1x10}
      - {series: 'moesaic_deployment_ready{job="starting", deployment="m@2"}', values: 0x10}
      - {series: 'moesaic_deployment_share{job="starting", deployment="m@2"}', values: 0x10}
      - {series: 'moesaic_deployment_ready{job="good", deployment="m@2", instance="a"}', values: 0x10}
      - {series: 'moesaic_deployment_ready{job="good", deployment="m@2", instance="b"}', values: 1x10}
      - {series: 'moesaic_deployment_share{job="good", deployment="m@2"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MoesaicDeploymentDown", job="bad"}', value: 1}]

  - name: a small deployment's errors
    interval: 1m
    input_series:
      - {series: 'moesaic_deployment_requests_total{job="bad", deployment="m@1", outcome="stop"}', values: 0+99000x20}
      - {series: 'moesaic_deployment_requests_total{job="bad", deployment="m@2", outcome="stop"}', values: 0+989x20}
      - {series: 'moesaic_deployment_requests_total{job="bad", deployment="m@2", outcome="error"}', values: 0+11x20}
      - {series: 'moesaic_deployment_requests_total{job="good", deployment="m@2", outcome="stop"}', values: 0+991x20}
      - {series: 'moesaic_deployment_requests_total{job="good", deployment="m@2", outcome="error"}', values: 0+9x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: [{labels: '{alertname="MoesaicDeploymentErrors", job="bad"}', value: 1}]

  - name: refusals
    interval: 1m
    input_series:
      - {series: 'moesaic_requests_total{job="bad", outcome="stop"}', values: 0+1000x20}
      - {series: 'moesaic_refusals_total{job="bad", cause="queue_full"}', values: 0+11x20}
      - {series: 'moesaic_requests_total{job="good", outcome="stop"}', values: 0+1000x20}
      - {series: 'moesaic_refusals_total{job="good", cause="queue_full"}', values: 0+9x20}
      - {series: 'moesaic_refusals_total{job="good", cause="tokens_per_minute"}', values: 0+500x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: [{labels: '{alertname="MoesaicQueueFull", job="bad"}', value: 1}]}

  - name: lost workers
    interval: 1m
    input_series:
      - {series: 'moesaic_deployment_pool_lost_total{job="bad", role="expert"}', values: 0x15 2x5}
      - {series: 'moesaic_deployment_pool_lost_total{job="bad", role="attention"}', values: 0x15 1x5}
      - {series: 'moesaic_deployment_pool_lost_total{job="good", role="expert", instance="a"}', values: 0x15 2x5}
      - {series: 'moesaic_deployment_pool_lost_total{job="good", role="expert", instance="b"}', values: 0x15 2x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="MoesaicLosingWorkers", job="bad"}', value: 1}]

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
      - {series: 'moesaic_deployment_kv_cache_usage{job="bad", deployment="m@1"}', values: 0.96x60}
      - {series: 'moesaic_deployment_kv_cache_usage{job="good", deployment="m@1"}', values: 0.94x60}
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
      - {series: 'moesaic_deployment_experts_without_holder{job="bad", deployment="m@1"}', values: 1x10}
      - {series: 'moesaic_deployment_experts_without_holder{job="mended", deployment="m@1"}', values: 0 0 0 0 0 384 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="MoesaicExpertWithoutHolder", job="bad"}', value: 1}]

  - name: pools
    interval: 1m
    input_series:
      - {series: 'moesaic_deployment_autoscaler_active{job="bad", deployment="m@1"}', values: 1x20}
      - {series: 'moesaic_deployment_pool_wanted{job="bad", deployment="m@1", role="attention"}', values: 4x20}
      - {series: 'moesaic_deployment_pool_max{job="bad", deployment="m@1", role="attention"}', values: 4x20}
      - {series: 'moesaic_deployment_pool_wanted{job="bad", deployment="m@1", role="expert"}', values: 3x20}
      - {series: 'moesaic_deployment_pool_max{job="bad", deployment="m@1", role="expert"}', values: 4x20}
      - {series: 'moesaic_deployment_autoscaler_active{job="grouped", deployment="m@1"}', values: 1x20}
      - {series: 'moesaic_deployment_pool_wanted{job="grouped", deployment="m@1", role="attention"}', values: 4x20}
      - {series: 'moesaic_deployment_pool_max{job="grouped", deployment="m@1", role="attention"}', values: 4x20}
      - {series: 'moesaic_deployment_groups_wanted{job="grouped", deployment="m@1"}', values: 2x20}
      - {series: 'moesaic_deployment_groups_max{job="grouped", deployment="m@1"}', values: 3x20}
      - {series: 'moesaic_deployment_autoscaler_active{job="fixed", deployment="m@1"}', values: 0x20}
      - {series: 'moesaic_deployment_pool_wanted{job="fixed", deployment="m@1", role="attention"}', values: 4x20}
      - {series: 'moesaic_deployment_pool_max{job="fixed", deployment="m@1", role="attention"}', values: 4x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="MoesaicPoolAtMaximum", job="bad"}', value: 1}]
