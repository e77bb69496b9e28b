# prometheus --config.file=deploy/monitoring/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yaml

scrape_configs:
  - job_name: moesaic  # use one job for each cluster, with a name that starts with "moesaic"
    # If the status page needs a key, so do the series that name tenants. A read-only key is enough.
    # authorization: {credentials_file: /etc/prometheus/moesaic.key}
    static_configs:
      - targets: ["127.0.0.1:8000"]  # list every router's HTTP port
