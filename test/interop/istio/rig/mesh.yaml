# A small shop. An object that names no namespace is in `shop`.
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: Namespace
    metadata: { name: shop, labels: { istio-injection: enabled } }
  - apiVersion: v1
    kind: Node
    metadata:
      name: node-a
      labels: { topology.kubernetes.io/region: eu, topology.kubernetes.io/zone: eu-a }
    # Istio injects a native sidecar only if every kubelet is new enough.
    status: { nodeInfo: { kubeletVersion: v1.34.3 } }
  - { apiVersion: v1, kind: ServiceAccount, metadata: { name: web } }
  - { apiVersion: v1, kind: ServiceAccount, metadata: { name: cart } }
  - { apiVersion: v1, kind: ServiceAccount, metadata: { name: checkout } }
  - { apiVersion: v1, kind: ServiceAccount, metadata: { name: ads } }
  - { apiVersion: v1, kind: ServiceAccount, metadata: { name: legacy } }

  - apiVersion: v1
    kind: Service
    metadata: { name: istiod, namespace: istio-system }
    spec:
      clusterIP: 10.96.0.10
      ports: [{ name: https-dns, port: 15012 }]
  - apiVersion: v1
    kind: Service
    metadata: { name: web }
    spec:
      clusterIP: 10.96.0.40
      selector: { app: web }
      ports: &ports
        - { name: http, port: 8080 }
        - &h2c { name: http2, port: 8081 }
        - &grpc { name: grpc, port: 7070 }
        - &tcp { name: tcp, port: 6379 }
        - &greeter { name: tcp-greeter, port: 2525 }
        - &https { name: https, port: 8443 }
        - &web { name: unnamed-web, port: 9090 }
        - &echo { name: unnamed-echo, port: 9091 }
  # These two let a caller with a sidecar choose between the pods that are compared.
  - apiVersion: v1
    kind: Service
    metadata: { name: web-sidecar }
    spec: { clusterIP: 10.96.0.41, selector: { pod: web-sidecar }, ports: *ports }
  - apiVersion: v1
    kind: Service
    metadata: { name: web-mesh }
    spec: { clusterIP: 10.96.0.42, selector: { pod: web-mesh }, ports: *ports }
  - apiVersion: v1
    kind: Service
    metadata: { name: cart }
    spec:
      clusterIP: 10.96.0.30
      selector: { app: cart }
      ports:
        [
          { name: http, port: 80, targetPort: 8080 },
          *h2c,
          *grpc,
          *tcp,
          *greeter,
          *https,
          *web,
          *echo,
        ]
  - apiVersion: v1
    kind: Service
    metadata: { name: legacy }
    spec:
      clusterIP: 10.96.0.60
      selector: { app: legacy }
      ports: [{ name: http, port: 8080 }, *h2c, { name: grpc, port: 9000 }, *tcp, *https]

  # Pods with the label stock-envoy run an Envoy that lacks Istio's own filters.
  - apiVersion: networking.istio.io/v1alpha3
    kind: EnvoyFilter
    metadata: { name: stock-envoy, namespace: istio-system }
    spec:
      workloadSelector: { labels: { stock-envoy: 'true' } }
      configPatches:
        - applyTo: HTTP_FILTER
          match:
            {
              listener:
                {
                  filterChain:
                    {
                      filter:
                        {
                          name: &manager envoy.filters.network.http_connection_manager,
                          subFilter: { name: istio.metadata_exchange },
                        },
                    },
                },
            }
          patch: { operation: REMOVE }
        - applyTo: HTTP_FILTER
          match:
            {
              listener:
                { filterChain: { filter: { name: *manager, subFilter: { name: istio.stats } } } },
            }
          patch: { operation: REMOVE }
        - applyTo: HTTP_FILTER
          match:
            {
              listener:
                { filterChain: { filter: { name: *manager, subFilter: { name: istio.alpn } } } },
            }
          patch: { operation: REMOVE }
        - applyTo: NETWORK_FILTER
          match: { listener: { filterChain: { filter: { name: istio.metadata_exchange } } } }
          patch: { operation: REMOVE }
        - applyTo: NETWORK_FILTER
          match: { listener: { filterChain: { filter: { name: istio.stats } } } }
          patch: { operation: REMOVE }

  # These have sidecars.
  - apiVersion: v1
    kind: Pod
    metadata:
      name: cart-v1
      labels: { app: cart, version: v1, stock-envoy: 'true' }
      annotations: &stock
        proxy.istio.io/config: '{"discoveryAddress": "istiod.istio-system.svc:15112"}'
    spec:
      nodeName: node-a
      serviceAccountName: cart
      containers: &app [{ name: app, image: example.invalid/app }]
  - apiVersion: v1
    kind: Pod
    metadata:
      name: cart-v2
      labels: { app: cart, version: v2, stock-envoy: 'true' }
      annotations: *stock
    spec: { nodeName: node-a, serviceAccountName: cart, containers: *app }
  - apiVersion: v1
    kind: Pod
    metadata:
      name: web-sidecar
      labels: { app: web, version: v1, pod: web-sidecar, stock-envoy: 'true' }
      annotations: *stock
    spec: { nodeName: node-a, serviceAccountName: web, containers: *app }

  # These have the agent alone, for proxyless gRPC.
  - apiVersion: v1
    kind: Pod
    metadata:
      name: checkout
      labels: { app: checkout }
      annotations: &proxyless { inject.istio.io/templates: grpc-agent }
    spec: { nodeName: node-a, serviceAccountName: checkout, containers: *app }
  - apiVersion: v1
    kind: Pod
    metadata: { name: ads, labels: { app: ads }, annotations: *proxyless }
    spec: { nodeName: node-a, serviceAccountName: ads, containers: *app }

  # This one is outside the mesh.
  - apiVersion: v1
    kind: Pod
    metadata: { name: legacy, labels: { app: legacy, sidecar.istio.io/inject: 'false' } }
    spec: { nodeName: node-a, serviceAccountName: legacy, containers: *app }

  # This one is in the mesh with one container.
  - apiVersion: v1
    kind: Pod
    metadata:
      name: web-mesh
      labels:
        app: web
        version: v1
        pod: web-mesh
        sidecar.istio.io/inject: 'false'
        security.istio.io/tlsMode: istio
    spec:
      nodeName: node-a
      serviceAccountName: web
      containers:
        - name: app
          image: example.invalid/app
          env:
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
            - { name: INSTANCE_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - {
                name: SERVICE_ACCOUNT,
                valueFrom: { fieldRef: { fieldPath: spec.serviceAccountName } },
              }
          volumeMounts:
            - { name: istio-token, mountPath: /var/run/secrets/tokens }
            - { name: istiod-ca-cert, mountPath: /var/run/secrets/istio }
            - { name: istio-podinfo, mountPath: /etc/istio/pod }
      volumes:
        - name: istio-token
          projected:
            sources:
              - serviceAccountToken:
                  { audience: istio-ca, expirationSeconds: 43200, path: istio-token }
        - { name: istiod-ca-cert, configMap: { name: istio-ca-root-cert } }
        - name: istio-podinfo
          downwardAPI:
            items:
              - { path: labels, fieldRef: { fieldPath: metadata.labels } }
              - { path: annotations, fieldRef: { fieldPath: metadata.annotations } }
