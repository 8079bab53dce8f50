'use strict';

// Follows a change from Kubernetes, through each istiod, to every client's ACK.

const { isDeepStrictEqual } = require('node:util');
const { ISTIODS } = require('./network');
const { until } = require('./processes');

const LISTENER = 'type.googleapis.com/envoy.config.listener.v3.Listener';
const ISTIO_KINDS = {
  'networking.istio.io/v1':
    'destinationrules gateways serviceentries sidecars virtualservices workloadentries',
  'networking.istio.io/v1alpha3': 'envoyfilters',
  'security.istio.io/v1': 'authorizationpolicies peerauthentications requestauthentications',
  'telemetry.istio.io/v1': 'telemetries',
};
const SECONDS = 60;

const keyOf = ({ kind, metadata }) => `${kind} ${metadata.namespace}/${metadata.name}`;
const hostOf = ({ metadata }) => `${metadata.name}.${metadata.namespace}.svc.cluster.local`;

function expectSame(what, actual, expected) {
  const [has, wants] = [actual, expected].map(list => new Set(list));
  if (isDeepStrictEqual(has, wants)) return;
  const odd = [...has, ...wants].filter(each => has.has(each) !== wants.has(each));
  throw new Error(`its ${what} differ in ${odd.slice(0, 5).join(', ')}`);
}

/** Throws unless an istiod has read every object, Service and endpoint that Kubernetes has. */
async function checkInformed(rig, istiod) {
  const { kubernetes } = rig;
  const paths = Object.entries(ISTIO_KINDS).flatMap(([group, kinds]) =>
    kinds.split(' ').map(kind => `/apis/${group}/${kind}`),
  );
  const objects = (await Promise.all(paths.map(path => kubernetes.list(path)))).flat();
  const configs = await rig.debug('configz', istiod);
  const versionOf = object => `${keyOf(object)} ${object.metadata.resourceVersion}`;
  expectSame('objects', configs.map(versionOf), objects.map(versionOf));

  const services = await kubernetes.list('/api/v1/services');
  const registry = await rig.debug('registryz', istiod);
  expectSame(
    'Services',
    registry
      .filter(each => each.Attributes.ServiceRegistry === 'Kubernetes')
      .map(each => `${each.hostname} ${each.ResourceVersion}`),
    services.map(each => `${hostOf(each)} ${each.metadata.resourceVersion}`),
  );

  const pods = (await kubernetes.list('/api/v1/pods')).filter(pod => pod.status.podIP);
  const shards = await rig.debug('endpointShardz', istiod);
  for (const service of services.filter(each => each.spec.selector)) {
    const { namespace } = service.metadata;
    const selector = Object.entries(service.spec.selector);
    const isSelected = ({ metadata }) =>
      metadata.namespace === namespace &&
      selector.every(([key, value]) => metadata.labels?.[key] === value);
    const endpoints = Object.values(shards[hostOf(service)]?.[namespace]?.Shards ?? {}).flat();
    expectSame(
      `endpoints of ${hostOf(service)}`,
      endpoints.flatMap(each => each.Addresses),
      pods.filter(isSelected).map(pod => pod.status.podIP),
    );
  }
  return true;
}

/**
 * Changes a policy that selects no pod, and waits until each istiod has built a push from it. That
 * push holds every earlier change, and sends every client its Listeners again.
 */
async function mark(rig) {
  const marker = `marker-${process.hrtime.bigint()}`;
  await rig.kubernetes.apply({
    apiVersion: 'security.istio.io/v1',
    kind: 'AuthorizationPolicy',
    metadata: { name: 'marker', namespace: 'istio-system' },
    spec: { selector: { matchLabels: { marker } } },
  });
  for (const { name } of ISTIODS) {
    const isBuilt = async () => JSON.stringify(await rig.debug('authorizationz', name));
    await until(`a push by ${name}`, async () => (await isBuilt()).includes(marker), SECONDS);
  }
}

async function streamsOf(rig) {
  const lists = await Promise.all(ISTIODS.map(({ name }) => rig.debug('syncz', name)));
  return lists.flat();
}

/** Resolves once the `pods` have streams, and every stream has answered all that it was sent. */
async function settle(rig, pods) {
  for (const { name } of ISTIODS) {
    await until(`${name} to read the cluster`, () => checkInformed(rig, name), SECONDS);
  }
  for (const pod of pods) {
    const isOfPod = each => each.proxy.startsWith(`${pod}.`) && each.resources?.[LISTENER]?.sent;
    await until(`a stream from ${pod}`, async () => (await streamsOf(rig)).some(isOfPod), SECONDS);
  }
  await mark(rig);
  // A nonce that is newer than these belongs to the first marker's push or to a later one.
  const old = new Set((await streamsOf(rig)).map(each => each.resources?.[LISTENER]?.sent));
  await mark(rig);
  const isAnswered = async () => {
    for (const { proxy, resources = {} } of await streamsOf(rig)) {
      for (const [type, { sent, acked, lastError }] of Object.entries(resources)) {
        if (sent && type === LISTENER && old.has(sent)) throw new Error(`${proxy} awaits a push`);
        if (sent !== acked && !lastError) throw new Error(`${proxy} has not answered for ${type}`);
      }
    }
    return true;
  };
  await until('every ACK', isAnswered, SECONDS);
}

module.exports = { settle };
