# KubeEdge's NodeGroup API, with a richer status. A cluster that has KubeEdge's own CRD can keep it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodegroups.apps.kubeedge.io
spec:
  group: apps.kubeedge.io
  scope: Cluster
  names: {kind: NodeGroup, plural: nodegroups, singular: nodegroup, shortNames: [ng]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: .status.ready}
        - {name: Status, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: The nodes of one site. Members get the label apps.kubeedge.io/belonging-to.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                nodes:
                  description: Members, by name.
                  type: array
                  items: {type: string}
                matchLabels:
                  description: Nodes with all of these labels are members too. An empty map selects every node.
                  type: object
                  additionalProperties: {type: string}
                topologyEnabled:
                  description: Also set each member's topology.kubernetes.io/zone to the group's name.
                  type: boolean
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                phase:
                  description: Available if it has members, all are Ready, and it has no problem.
                  type: string
                  enum: [Processing, Available]
                ready: {description: Ready members out of all members., type: string}
                message: {description: Why it is not Available., type: string}
                nodeStatuses:
                  description: Each node that the spec selects. Those that Failed are not members.
                  type: array
                  items:
                    type: object
                    required: [nodeName, readyStatus, selectionStatus]
                    properties:
                      nodeName: {type: string}
                      readyStatus: {type: string, enum: [Ready, NotReady, Unknown]}
                      selectionStatus: {type: string, enum: [Succeeded, Failed]}
                      selectionStatusReason: {type: string}
                problems:
                  description: Mistakes to mend. Each message starts with the field.
                  type: array
                  items:
                    type: object
                    properties:
                      reason: {type: string}
                      message: {type: string}
