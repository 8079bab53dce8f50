global:
  hub: example.invalid/istio
  tag: 1.32.0
istiodRemote:
  injectionURL: https://localhost:15017/inject
meshConfig:
  defaultConfig:
    # A connection keeps its old policy while Envoy drains it, and each phase waits for that to end.
    drainDuration: 1s
  extensionProviders:
    - name: authz-http
      envoyExtAuthzHttp:
        service: legacy.shop.svc.cluster.local
        port: 8080
        pathPrefix: /authz
        includeRequestHeadersInCheck: [x-pass, x-case]
        headersToUpstreamOnAllow: [x-checked]
    - name: authz-grpc
      envoyExtAuthzGrpc:
        service: legacy.shop.svc.cluster.local
        port: 9000
