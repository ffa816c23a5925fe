# Adds servers while requests wait or the KV cache is nearly full.
# It needs Prometheus and an adapter, such as prometheus-adapter, that offers these two metrics for pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: halimede
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: halimede}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: "5"}
    - type: Pods
      pods:
        metric: {name: "vllm:kv_cache_usage_perc"}
        target: {type: AverageValue, averageValue: 800m}
  behavior:
    scaleDown: # a server takes minutes to start, and takes its prefix cache with it
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
