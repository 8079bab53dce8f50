'use strict';

// Builders of the objects that phases apply. An object that names no namespace is in `shop`.

const fs = require('node:fs');
const { toObjects } = require('./rig');

const MESH = toObjects(fs.readFileSync(require.resolve('./rig/mesh.yaml'), 'utf8'));
const GROUPS = {
  'security.istio.io/v1': /^(Authorization|PeerAuthentication|RequestAuthentication)/,
  'telemetry.istio.io/v1': /^Telemetry$/,
  'networking.istio.io/v1alpha3': /^EnvoyFilter$/,
  v1: /^Service$/,
};

/** An Istio object or a Service. Its name may be `namespace/name`. */
function object(kind, fullName, spec, metadata) {
  const group = Object.keys(GROUPS).find(each => GROUPS[each].test(kind));
  const [name, namespace] = fullName.split('/').reverse();
  const apiVersion = group ?? 'networking.istio.io/v1';
  return { apiVersion, kind, metadata: { name, namespace, ...metadata }, spec };
}

/**
 * A copy of one of mesh.yaml's pods, and a Service of the same name with the ports of `web`. `env`
 * is for its application.
 */
function podLike(model, name, { namespace, serviceAccount, labels, annotations, env = {} } = {}) {
  const find = (kind, wanted) =>
    structuredClone(MESH.find(each => each.kind === kind && each.metadata.name === wanted));
  const pod = find('Pod', model);
  const { metadata, spec } = pod;
  Object.assign(metadata, { name, namespace });
  metadata.labels = { ...metadata.labels, pod: name, ...labels };
  metadata.annotations = { ...metadata.annotations, ...annotations };
  spec.serviceAccountName = serviceAccount ?? spec.serviceAccountName;
  const variables = Object.entries(env).map(([name, value]) => ({ name, value }));
  spec.containers[0].env = [...(spec.containers[0].env ?? []), ...variables];
  const { ports } = find('Service', 'web').spec;
  return [pod, object('Service', name, { selector: { pod: name }, ports }, { namespace })];
}

/** The selector of the pods that are compared. */
const WEB = { matchLabels: { app: 'web' } };

module.exports = { WEB, object, podLike };
