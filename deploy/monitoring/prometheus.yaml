# prometheus --config.file=deploy/monitoring/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: moesaic  # use one job for each cluster, with a name that starts with "moesaic"
    # In a cluster with an admin key, the series that name tenants need a key that may see the status page.
    # authorization: {credentials_file: /etc/prometheus/moesaic.key}
    static_configs:
      - targets: ["127.0.0.1:8000"]  # list every router's HTTP port
