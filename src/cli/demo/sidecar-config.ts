// What the control plane tells the demo's application: mutual TLS both ways, and who may call it.
import {
  type Backend,
  cluster,
  endpoints,
  type JsonResource,
  listener,
  routes,
  serverListener,
} from '../../testing';
import { spiffeId } from './authority';

const typed = (name: string, fields: object): object => ({
  '@type': `type.googleapis.com/envoy.extensions.${name}`,
  ...fields,
});

/** The application's key reaches it in its environment, and so never crosses the control plane. */
const tlsContext = (validation?: object): object => ({
  tls_certificates: [
    {
      certificate_chain: { environment_variable: 'DEMO_CERT' },
      private_key: { environment_variable: 'DEMO_KEY' },
    },
  ],
  validation_context: { trusted_ca: { environment_variable: 'DEMO_CA' }, ...validation },
});

/** Takes the callers of every port. It requires a certificate, and lets only `caller` in. */
export function inbound(caller: string): JsonResource {
  const principals = [{ authenticated: { principal_name: { exact: spiffeId(caller) } } }];
  const policies = { [caller]: { permissions: [{ any: true }], principals } };
  const rbac = typed('filters.http.rbac.v3.RBAC', { rules: { action: 'ALLOW', policies } });
  const originalDst = typed('filters.listener.original_dst.v3.OriginalDst', {});
  return serverListener('0.0.0.0:15006', {
    name: 'inbound',
    traffic_direction: 'INBOUND',
    listener_filters: [{ name: 'original_dst', typed_config: originalDst }],
    tls: {
      require_client_certificate: true,
      common_tls_context: { ...tlsContext(), alpn_protocols: ['h2', 'http/1.1'] },
    },
    filters: [{ name: 'rbac', typed_config: rbac }],
    routes: routes('inbound', 'app'),
  });
}

/** One version of a service, whose backend must prove that it is that service. */
export function upstream(service: string, version: string, backend: Backend): JsonResource[] {
  const name = `${service}-${version}`;
  const san = { san_type: 'URI', matcher: { exact: spiffeId(service) } };
  const typed_config = typed('transport_sockets.tls.v3.UpstreamTlsContext', {
    common_tls_context: tlsContext({ match_typed_subject_alt_names: [san] }),
  });
  return [
    cluster(name, { transport_socket: { name: 'tls', typed_config } }),
    endpoints(name, [backend]),
  ];
}

/** Sends all three services to one version. */
export function outbound(version: string): JsonResource[] {
  const proxy = typed('filters.network.tcp_proxy.v3.TcpProxy', {
    stat_prefix: 'stock',
    cluster: `stock-${version}`,
  });
  return [
    listener('cart'),
    routes('cart', `cart-${version}`),
    listener('orders:50051'),
    routes('orders:50051', `orders-${version}`),
    serverListener('0.0.0.0:7000', {
      name: 'stock:7000',
      traffic_direction: 'OUTBOUND',
      chain: { filters: [{ name: 'tcp', typed_config: proxy }] },
    }),
  ];
}
