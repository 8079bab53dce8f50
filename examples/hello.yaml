# A mesh of one service, for the README's first application. Serve it with `xds-mesh serve`.
resources:
  # The way out: requests for http://hello/ go to the cluster `hello`.
  - '@type': type.googleapis.com/envoy.config.listener.v3.Listener
    name: hello
    api_listener:
      api_listener:
        '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
        route_config:
          virtual_hosts:
            - name: hello
              domains: ['*']
              routes:
                - match: { prefix: / }
                  route: { cluster: hello }
        http_filters:
          - &router
            name: router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  - '@type': type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: hello
    type: STATIC
    load_assignment:
      endpoints:
        - lb_endpoints:
            - endpoint:
                address:
                  socket_address: { address: 127.0.0.1, port_value: 8080 }

  # The way in: the server on port 8080 takes every request but those for /admin. Each port that an
  # application listens on needs a Listener, and this bootstrap finds it by the address in its name.
  - '@type': type.googleapis.com/envoy.config.listener.v3.Listener
    name: grpc/server?xds.resource.listening_address=0.0.0.0:8080
    address:
      socket_address: { address: 0.0.0.0, port_value: 8080 }
    filter_chains:
      - filters:
          - name: http
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              route_config:
                virtual_hosts:
                  - name: app
                    domains: ['*']
                    routes:
                      - match: { prefix: / }
                        non_forwarding_action: {}
              http_filters:
                - name: rbac
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                    rules:
                      action: DENY
                      policies:
                        no-admin:
                          permissions: [{ url_path: { path: { prefix: /admin } } }]
                          principals: [{ any: true }]
                - *router
