'use strict';

/** The bridge's address, which is the node's and the DNS server's. */
const HUB_IP = '10.244.0.1';
const SERVICE_RANGE = '10.96.0.0/16';
/** The cluster IP of the Service `istiod`. Every other cluster IP refuses connections. */
const ISTIOD_IP = '10.96.0.10';

/**
 * The second istiod serves the pods that run a stock Envoy. That lacks Istio's metadata exchange,
 * and no EnvoyFilter can take it out of a cluster.
 */
const ISTIODS = [
  {
    name: 'istiod',
    debugPort: 8080,
    webhookPort: 15017,
    xdsPort: 15012,
    env: {
      ISTIOD_CUSTOM_HOST: 'localhost',
      INJECTION_WEBHOOK_CONFIG_NAME: 'istio-sidecar-injector',
    },
  },
  {
    name: 'istiod-stock',
    debugPort: 8180,
    webhookPort: 15117,
    xdsPort: 15112,
    env: {
      PILOT_ENABLE_METADATA_EXCHANGE: 'false',
      INJECT_ENABLED: 'false',
      INJECTION_WEBHOOK_CONFIG_NAME: '',
    },
  },
];

module.exports = { HUB_IP, ISTIODS, ISTIOD_IP, SERVICE_RANGE };
