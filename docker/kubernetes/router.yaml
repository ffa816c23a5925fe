# vllm-router, which finds the servers by their label. Clients call the Service `halimede`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: halimede-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: halimede-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: halimede-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: halimede-router}
subjects:
  - {kind: ServiceAccount, name: halimede-router}
---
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
            - --selector=app=halimede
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
---
apiVersion: v1
kind: Service
metadata:
  name: halimede
spec:
  selector: {app: halimede-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
