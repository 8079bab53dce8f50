'use strict';

const { LinkerdClient, register } = require('xds-mesh/linkerd');
const L = require('../support/linkerd');

const ORDERS = 'orders.shop.svc.cluster.local:8080';

/** A control plane and a registered client. `variables` go to `linkerd.env`. */
async function startClient(t, { variables, tls, ...options } = {}) {
  const linkerd = await L.startLinkerd(t, { tls });
  const warnings = [];
  const logger = { warn: line => warnings.push(line) };
  const client = new LinkerdClient({ env: linkerd.env(variables), logger, ...options });
  t.teardown(() => client.close());
  register({ client });
  return { linkerd, client, warnings };
}

const endpointsOf = snapshot =>
  [...snapshot.clusters.values()].flatMap(
    ({ endpoints }) => endpoints?.priorities.flat().flatMap(each => each.endpoints) ?? [],
  );

/** Keeps the latest snapshot of a target. */
function follow(t, client, target = ORDERS) {
  const seen = { errors: [] };
  seen.watch = client.watchTarget(target).on('error', error => seen.errors.push(error));
  seen.watch.on('update', snapshot => {
    seen.snapshot = snapshot;
    seen.endpoints = endpointsOf(snapshot);
    seen.addresses = seen.endpoints.map(({ address }) => address).join(' ');
  });
  t.teardown(() => seen.watch.close());
  return seen;
}

const next = (client, event) => new Promise(resolve => client.once(event, resolve));

module.exports = { ORDERS, follow, next, startClient };
