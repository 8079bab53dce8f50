'use strict';

// Builders of requests to the pod under test, and the outcomes that policies give them.

const { WEB, object, podLike } = require('./objects');

const HOSTS = { legacy: '{ip}', clerk: '{pod}.shop' };

/** `where` is a scheme, a port and a path, as in `http:8080/items`. `legacy` is outside the mesh. */
function from(caller) {
  const host = HOSTS[caller] ?? '{pod}';
  return (where, expect, fields) => {
    const [, scheme, port, path] = /^(\w+):(\d+)(.*)$/s.exec(where);
    const via = scheme === 'h2' ? { via: 'http2' } : undefined;
    const url = `${via ? 'http' : scheme}://${host}:${port}`;
    const target = /^(http|h2)/.test(scheme) ? { url, path: path || '/' } : { url: url + path };
    return { from: caller, ...target, ...via, expect, ...fields };
  };
}

/** A pod with a sidecar in the namespace `staff`, whose service account is `clerk`. */
const CLERK = [
  {
    apiVersion: 'v1',
    kind: 'Namespace',
    metadata: { name: 'staff', labels: { 'istio-injection': 'enabled' } },
  },
  { apiVersion: 'v1', kind: 'ServiceAccount', metadata: { name: 'clerk', namespace: 'staff' } },
  podLike('cart-v1', 'clerk', {
    namespace: 'staff',
    serviceAccount: 'clerk',
    labels: { app: 'clerk' },
  })[0],
];

const policy = (name, action, rules, { metadata, selector = WEB, ...fields } = {}) =>
  object('AuthorizationPolicy', name, { selector, action, rules, ...fields }, metadata);

module.exports = {
  CLERK,
  policy,
  cart: from('cart-v1'),
  clerk: from('clerk'),
  plain: from('legacy'),
  OK: { status: 200, body: 'ok', seen: [{}] },
  DENIED: { status: 403, body: 'RBAC: access denied', seen: [] },
  CALLED: { code: 0, body: 'ok', seen: [{}] },
  CALL_DENIED: { code: 7, details: 'RBAC: access denied', seen: [] },
  ECHOED: { body: /hello case-\w+\n$/, seen: [{}] },
  CLOSED: { ending: 'closed', seen: [] },
};
