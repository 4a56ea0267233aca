global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tidemill
    authorization:
      credentials_file: /run/secrets/tidemill_token
    static_configs:
      - targets: ["tidemill:8455"]
