apiVersion: apps.kubeedge.io/v1alpha1
kind: EdgeApplication
metadata:
  name: signs
spec:
  workloadScope:
    targetNodeLabels:
      - labelSelector:
          matchExpressions:
            - {key: example.com/city, operator: In, values: [lyon]}
        overriders:
          replicas: 2
  workloadTemplate:
    manifests:
      - apiVersion: apps/v1
        kind: Deployment
        metadata: {name: signs}
        spec:
          selector:
            matchLabels: {app: signs}
          template:
            metadata:
              labels: {app: signs}
            spec:
              containers:
                - name: signs
                  image: registry.k8s.io/e2e-test-images/agnhost:2.53
                  args: [serve-hostname, --port=8080]
      - apiVersion: v1
        kind: Service
        metadata: {name: signs}
        spec:
          selector: {app: signs}
          ports: [{port: 80, targetPort: 8080}]
