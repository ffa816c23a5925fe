# The model servers. Set the image, the model and the number of GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: halimede
spec:
  selector:
    matchLabels: {app: halimede}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app: halimede}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 150 # the pause below, --shutdown-timeout, and 9 s to exit
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: halimede
          image: halimede:gpu
          args: [HuggingFaceTB/SmolLM2-1.7B-Instruct, --served-model-name, llm, --shutdown-timeout, "120"]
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: halimede
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: halimede}
