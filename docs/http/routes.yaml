# The routes of every site. Each backend is a Service's name, so the node's agent chooses the endpoint.
apiVersion: v1
kind: ConfigMap
metadata:
  name: front-door
data:
  routes.yaml: |
    http:
      routers: # Each serves both HTTP and HTTPS. Of those that match, the longest rule wins.
        till:
          rule: Host(`till.shop.example`)
          service: checkout
        stock:
          rule: Host(`till.shop.example`) && PathPrefix(`/stock/`)
          service: stock
        signs:
          rule: HostRegexp(`^.+\.signs\.shop\.example$`)
          service: stock
      services: # The last dot saves a walk through the search domains.
        checkout:
          loadBalancer:
            servers: [url: "http://checkout.default.svc.cluster.local."]
        stock:
          loadBalancer:
            servers: [url: "http://stock.default.svc.cluster.local."]
    tls:
      certificates:
        - {certFile: /run/front-door/tls.crt, keyFile: /run/front-door/tls.key}
