# prometheus --config.file=deploy/monitoring/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: moesaic  # one job for each cluster, with a name that starts so
    static_configs:
      - targets: ["127.0.0.1:8000"]  # every router's HTTP port
