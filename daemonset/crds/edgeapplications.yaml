# KubeEdge's EdgeApplication API, with a richer status. A cluster that has KubeEdge's own CRD can keep it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: edgeapplications.apps.kubeedge.io
spec:
  group: apps.kubeedge.io
  scope: Namespaced
  names: {kind: EdgeApplication, plural: edgeapplications, singular: edgeapplication, shortNames: [eapp]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: .status.ready}
        - {name: Targets, type: string, jsonPath: .status.targets}
        - {name: Status, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: Manifests to run across groups of nodes.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [workloadScope]
              properties:
                workloadTemplate:
                  type: object
                  properties:
                    manifests:
                      description: Each Deployment and StatefulSet is copied for each target. The rest are made once.
                      type: array
                      items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                workloadScope:
                  type: object
                  properties:
                    targetNodeGroups:
                      type: array
                      items:
                        type: object
                        required: [name]
                        properties:
                          name: {description: The group's name., type: string}
                          overriders: &overriders
                            description: What this target changes in its copy of each workload.
                            type: object
                            properties:
                              replicas: {type: integer}
                              imageOverriders:
                                type: array
                                items:
                                  type: object
                                  required: [component, operator]
                                  properties:
                                    component: {type: string, enum: [Registry, Repository, Tag]}
                                    operator: {type: string, enum: [add, remove, replace]}
                                    value: {type: string}
                                    predicate:
                                      description: Picks one image. Without it, those of all containers.
                                      type: object
                                      required: [path]
                                      properties:
                                        path:
                                          description: Such as /spec/template/spec/containers/0/image.
                                          type: string
                              envOverriders:
                                type: array
                                items:
                                  type: object
                                  required: [containerName, operator]
                                  properties:
                                    containerName: {type: string}
                                    operator: {type: string, enum: [add, remove, replace]}
                                    value:
                                      type: array
                                      items:
                                        type: object
                                        required: [name]
                                        properties:
                                          name: {type: string}
                                          value: {type: string}
                                          valueFrom: {type: object, x-kubernetes-preserve-unknown-fields: true}
                              commandOverriders: &words
                                type: array
                                items:
                                  type: object
                                  required: [containerName, operator]
                                  properties:
                                    containerName: {type: string}
                                    operator: {type: string, enum: [add, remove]}
                                    value: {type: array, items: {type: string}}
                              argsOverriders: *words
                              resourcesOverriders:
                                type: array
                                items:
                                  type: object
                                  required: [containerName]
                                  properties:
                                    containerName: {type: string}
                                    value:
                                      type: object
                                      properties:
                                        requests: &amounts
                                          type: object
                                          additionalProperties: {x-kubernetes-int-or-string: true}
                                        limits: *amounts
                                        claims:
                                          description: Accepted and ignored, as in KubeEdge.
                                          type: array
                                          items: {type: object, x-kubernetes-preserve-unknown-fields: true}
                    targetNodeLabels:
                      type: array
                      items:
                        type: object
                        properties:
                          labelSelector:
                            description: The nodes to run on. Pods spread over the groups of those nodes.
                            type: object
                            properties:
                              matchLabels: {type: object, additionalProperties: {type: string}}
                              matchExpressions:
                                type: array
                                items:
                                  type: object
                                  required: [key, operator]
                                  properties:
                                    key: {type: string}
                                    operator: {description: "In, NotIn, Exists or DoesNotExist.", type: string}
                                    values: {type: array, items: {type: string}}
                          overriders: *overriders
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                phase:
                  description: Available if every object is, and there is no problem.
                  type: string
                  enum: [Processing, Available]
                ready: {description: Ready replicas out of those wanted., type: string}
                targets: {description: Available targets out of all targets., type: string}
                message: {description: What most needs attention., type: string}
                waitingFor: {description: What the rollout order waits for., type: string}
                unservedGroups:
                  description: Groups that a target covers, and in which some workload has no ready replica.
                  type: array
                  items: {type: string}
                workloadStatus:
                  description: Each object that the application asks for.
                  type: array
                  items:
                    type: object
                    required: [identifier]
                    properties:
                      conditions: {type: string, enum: [Processing, Available]}
                      ready: {type: string}
                      identifier:
                        type: object
                        required: [ordinal]
                        properties:
                          ordinal: {description: The index of its manifest., type: integer, minimum: 0}
                          group: {type: string}
                          version: {type: string}
                          kind: {type: string}
                          resource: {type: string}
                          namespace: {type: string}
                          name: {type: string}
                problems:
                  description: Mistakes to mend. Each message starts with the field.
                  type: array
                  items:
                    type: object
                    properties:
                      reason: {type: string}
                      message: {type: string}
