resources:
  - '@type': type.googleapis.com/envoy.config.listener.v3.Listener
    name: orders-inbound
    traffic_direction: INBOUND
    address:
      socket_address: { address: 0.0.0.0, port_value: 8080 }
    filter_chains:
      # Every caller needs a certificate from the mesh's authority.
      - transport_socket:
          name: tls
          typed_config:
            '@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext
            require_client_certificate: true
            common_tls_context:
              tls_certificates:
                - certificate_chain: { filename: cert.pem }
                  private_key: { filename: key.pem }
              validation_context:
                trusted_ca: { filename: ca.pem }
        filters:
          - name: http
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
              stat_prefix: orders
              normalize_path: true
              route_config:
                virtual_hosts:
                  - name: orders
                    domains: ['*']
                    routes:
                      # On a served port, a route to any cluster leads to the application.
                      - match: { prefix: / }
                        route: { cluster: app }
              http_filters:
                # Every request needs a token from the shop's login service.
                - name: tokens
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication
                    providers:
                      login:
                        issuer: https://login.shop.example
                        audiences: [orders]
                        local_jwks: { filename: jwks.json }
                    rules:
                      - match: { prefix: / }
                        requires: { provider_name: login }
                # Only the workload `web` may call, and only to read.
                - name: rbac
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC
                    rules:
                      action: ALLOW
                      policies:
                        web-reads:
                          permissions:
                            - header: { name: ':method', string_match: { exact: GET } }
                          principals:
                            - authenticated: { principal_name: { exact: 'spiffe://shop/web' } }
                - name: router
                  typed_config:
                    '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
