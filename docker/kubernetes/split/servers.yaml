# Prefillers and decoders, in place of ../servers.yaml. The image needs Mooncake. Set the pods' network below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: halimede-prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: halimede-split, role: prefill}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: halimede-split, role: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 150 # the pause below, --shutdown-timeout, and 9 s to exit
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: halimede
          image: halimede:gpu
          args:
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --served-model-name=llm
            - --shutdown-timeout=120
            - --kv-transfer-config.kv_connector=MooncakeConnector
            - --kv-transfer-config.kv_role=kv_producer
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1", memory: 16Gi}
          startupProbe: # half an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # not /health: the server restarts its own engine, and Triton
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # so that the router stops choosing this pod before it stops listening
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/halimede/.cache}
      volumes:
        - name: shared-memory # for Triton's stub and the ranks. A container's own is 64 MB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: cache # weights and compiled kernels. A claim here makes later starts faster
          emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: halimede-decode
spec:
  replicas: 1
  selector:
    matchLabels: {app: halimede-split, role: decode}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: halimede-split, role: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 150 # the pause below, --shutdown-timeout, and 9 s to exit
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: halimede
          image: halimede:gpu
          args:
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --served-model-name=llm
            - --shutdown-timeout=120
            - --kv-transfer-config.kv_connector=MooncakeConnector
            - --kv-transfer-config.kv_role=kv_consumer
            - --kv-transfer-config.kv_connector_extra_config.allowed_peers+=10.0.0.0/8:8998 # the pods' network
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1", memory: 16Gi}
          startupProbe: # half an hour to download and load
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # not /health: the server restarts its own engine, and Triton
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # so that the router stops choosing this pod before it stops listening
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /home/halimede/.cache}
      volumes:
        - name: shared-memory # for Triton's stub and the ranks. A container's own is 64 MB
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: cache # weights and compiled kernels. A claim here makes later starts faster
          emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # Mooncake has no authentication, so other pods may reach only the gateway
metadata:
  name: halimede-split
spec:
  podSelector:
    matchLabels: {app: halimede-split}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: halimede-split}
    - ports:
        - {port: 8000}
