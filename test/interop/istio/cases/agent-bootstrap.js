'use strict';

// A pod that is injected as usual, but whose agent runs no Envoy and redirects nothing. The
// application reads the bootstrap that the agent wrote for Envoy, and uses the agent's two sockets.

const { WEB, object, podLike } = require('../objects');
const { AS_CART, AS_WEB, everyProtocol } = require('../requests');

/** With DISABLE_ENVOY the agent would write no bootstrap and serve no secrets, so it runs this. */
const NO_ENVOY = {
  apiVersion: 'v1',
  kind: 'ConfigMap',
  metadata: { name: 'no-envoy' },
  data: { run: '#!/bin/sh\nexec sleep infinity\n' },
};

function podWith(annotations) {
  const [pod, service] = podLike('legacy', 'web-agent', {
    serviceAccount: 'web',
    labels: { app: 'web', version: 'v1', 'sidecar.istio.io/inject': 'true' },
    annotations: {
      'rig/app': 'auto',
      'proxy.istio.io/config': '{"binaryPath": "/etc/no-envoy/run"}',
      'sidecar.istio.io/userVolume':
        '{"no-envoy": {"configMap": {"name": "no-envoy", "defaultMode": 493}}}',
      'sidecar.istio.io/userVolumeMount': '{"no-envoy": {"mountPath": "/etc/no-envoy"}}',
      'traffic.sidecar.istio.io/includeInboundPorts': '',
      'traffic.sidecar.istio.io/includeOutboundIPRanges': '',
      ...annotations,
    },
    env: { GRPC_XDS_BOOTSTRAP: '/etc/istio/proxy/envoy-rev.json' },
  });
  pod.spec.containers[0].volumeMounts = [
    { name: 'istio-envoy', mountPath: '/etc/istio/proxy' },
    { name: 'istio-ca-crl', mountPath: '/var/run/secrets/istio/crl' },
    { name: 'workload-socket', mountPath: '/var/run/secrets/workload-spiffe-uds' },
  ];
  return [NO_ENVOY, pod, service];
}

/** The annotation removes the agent's probes, which would hold back the application for ever. */
const POD = podWith({ 'status.sidecar.istio.io/port': '0' });

async function checkStatusPorts(t, shop) {
  const get = url => shop.call({ from: 'legacy', url }, 'web-agent');
  t.equal((await get('http://{ip}:15021/healthz/ready')).status, 200, 'the pod is ready');
  const { body } = await get('http://{ip}:15020/stats/prometheus');
  t.match(body, /^istio_requests_total\{.*source_principal="[^"]*\/sa\/cart".*\} [1-9]/m);
}

const pods = ['web-sidecar', 'web-agent'];

module.exports = [
  {
    name: "the agent's Envoy bootstrap gives a sidecar's answers",
    objects: POD,
    run: checkStatusPorts,
    pods,
    requests: [
      ...everyProtocol('cart-v1', '{pod}', AS_CART),
      ...everyProtocol('{pod}', 'cart', AS_WEB, { http: 80 }),
    ],
  },
  {
    name: "under the agent's Envoy bootstrap, policy is enforced",
    objects: [
      POD,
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
  {
    name: 'an agent that keeps its status port serves our metrics among its own',
    objects: podWith({}),
    pods,
    requests: [{ from: 'cart-v1', url: 'http://{pod}:8080/', expect: { status: 200 } }],
    run: checkStatusPorts,
  },
];
