# Calls to xds:///orders go to blue, unless they carry the header x-canary.
resources:
  - '@type': type.googleapis.com/envoy.config.listener.v3.Listener
    name: orders
    api_listener:
      api_listener:
        '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
        route_config:
          virtual_hosts:
            - name: orders
              domains: ['*']
              routes:
                - match:
                    prefix: /
                    headers: [{ name: x-canary, present_match: true }]
                  route: { cluster: green }
                - match: { prefix: / }
                  route: { cluster: blue }
        http_filters:
          - name: router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  - &cluster
    '@type': type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: blue
    type: static
    lb_policy: least_request
    load_assignment:
      endpoints:
        - lb_endpoints:
            - endpoint:
                address:
                  socket_address: { address: 127.0.0.1, port_value: 50051 }

  - <<: *cluster
    name: green
    load_assignment:
      endpoints:
        - lb_endpoints:
            - endpoint:
                address:
                  socket_address: { address: 127.0.0.1, port_value: 50052 }
