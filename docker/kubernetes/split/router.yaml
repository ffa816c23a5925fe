# It replaces the Deployment of ../router.yaml, whose other objects it needs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: halimede-router
spec:
  replicas: 1 # each has its own picture of the servers' caches
  selector:
    matchLabels: {app: halimede-router}
  template:
    metadata:
      labels: {app: halimede-router}
    spec:
      serviceAccountName: halimede-router
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: router
          image: halimede:router
          args:
            - --host=0.0.0.0
            - --port=8000
            - --policy=cache_aware
            - --service-discovery
            - --vllm-pd-disaggregation
            - --prefill-selector=role=prefill
            - --decode-selector=role=decode
            - --service-discovery-port=8000
            - --service-discovery-namespace=$(NAMESPACE)
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            initialDelaySeconds: 10
