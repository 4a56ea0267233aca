# Edit these values, create the Secret that docs/deployment.md describes, then: kubectl apply -f docker/kubernetes
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidemill
data:
  BROKERS: kafka:9092
  TOPIC: flights
  RUN_DIRECTORY: s3://BUCKET/flights
  AWS_REGION: us-east-1
  TIDEMILL_DATA__LABEL: label
  TIDEMILL_DATA__ID: id
  TIDEMILL_DATA__TIME: time
  TIDEMILL_LOG__FORMAT: json
