'use strict';

// A pod that is injected as usual, but whose agent runs no Envoy and redirects nothing. The
// application reads the bootstrap that the agent wrote for Envoy, and uses the agent's two sockets.

const { WEB, object, podLike } = require('../objects');
const { AS_CART, AS_WEB, everyProtocol } = require('../requests');

const [pod, service] = podLike('legacy', 'web-agent', {
  serviceAccount: 'web',
  labels: { app: 'web', version: 'v1', 'sidecar.istio.io/inject': 'true' },
  annotations: {
    'rig/app': 'auto',
    'status.sidecar.istio.io/port': '0',
    'traffic.sidecar.istio.io/includeInboundPorts': '',
    'traffic.sidecar.istio.io/includeOutboundIPRanges': '',
  },
  env: { GRPC_XDS_BOOTSTRAP: '/etc/istio/proxy/envoy-rev.json' },
});
pod.spec.containers[0].volumeMounts = [
  { name: 'istio-envoy', mountPath: '/etc/istio/proxy' },
  { name: 'istio-ca-crl', mountPath: '/var/run/secrets/istio/crl' },
  { name: 'workload-socket', mountPath: '/var/run/secrets/workload-spiffe-uds' },
];
const pods = ['web-sidecar', 'web-agent'];

module.exports = [
  {
    name: "the agent's Envoy bootstrap gives a sidecar's answers",
    objects: [pod, service],
    pods,
    requests: [
      ...everyProtocol('cart-v1', '{pod}', AS_CART),
      ...everyProtocol('{pod}', 'cart', AS_WEB, { http: 80 }),
    ],
  },
  {
    name: "under the agent's Envoy bootstrap, policy is enforced",
    objects: [
      pod,
      service,
      object('PeerAuthentication', 'strict', { selector: WEB, mtls: { mode: 'STRICT' } }),
      object('AuthorizationPolicy', 'no-admin', {
        selector: WEB,
        action: 'DENY',
        rules: [{ to: [{ operation: { ports: ['8080'], paths: ['/admin'] } }] }],
      }),
    ],
    pods,
    warnings: [/RBAC denied/, /no filter chain for a plaintext connection/],
    requests: [
      { from: 'cart-v1', url: 'http://{pod}:8080/', expect: { status: 200 } },
      { from: 'cart-v1', url: 'http://{pod}:8080/admin', expect: { status: 403, seen: [] } },
      { from: 'legacy', url: 'http://{ip}:8080/', expect: { ending: 'closed', seen: [] } },
    ],
  },
];
