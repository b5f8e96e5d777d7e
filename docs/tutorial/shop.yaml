apiVersion: apps.kubeedge.io/v1alpha1
kind: EdgeApplication
metadata:
  name: shop
  annotations:
    edgeproxy.io/rollout-order: park-a=1, park-b
spec:
  workloadScope:
    targetNodeGroups:
      - name: park-a
        overriders:
          replicas: 2
      - name: park-b
        overriders:
          envOverriders:
            - containerName: web
              operator: replace
              value: [{name: LANGUAGE, value: de}]
  workloadTemplate:
    manifests:
      - apiVersion: apps/v1
        kind: Deployment
        metadata: {name: web}
        spec:
          replicas: 1
          selector:
            matchLabels: {app: web}
          template:
            metadata:
              labels: {app: web}
            spec:
              containers:
                - name: web
                  image: registry.k8s.io/e2e-test-images/agnhost:2.53
                  args: [serve-hostname, --port=8080]
                  env: [{name: LANGUAGE, value: en}]
      - apiVersion: v1
        kind: Service
        metadata: {name: web}
        spec:
          selector: {app: web}
          ports: [{port: 80, targetPort: 8080}]
      - apiVersion: apps/v1
        kind: StatefulSet
        metadata: {name: db}
        spec:
          serviceName: db
          selector:
            matchLabels: {app: db}
          template:
            metadata:
              labels: {app: db}
            spec:
              containers:
                - name: db
                  image: registry.k8s.io/e2e-test-images/agnhost:2.53
                  args: [serve-hostname, --port=8080]
      - apiVersion: v1
        kind: Service
        metadata: {name: db}
        spec:
          clusterIP: None
          selector: {app: db}
          ports: [{port: 8080}]
