'use strict';

/** Why xds-mesh may differ from grpc-go. Each is the name of a row in docs/compatibility.md. */
const REASONS = {
  policies: 'More policies',
  clusterTypes: 'More cluster types',
  sessions: 'Session affinity',
  matchers: 'Every route condition counts',
  impliedRouter: 'An empty filter chain',
  gateways: 'Trusted hops and RBAC',
  newTls: 'TLS that cannot be set up',
  unhonoured: 'Settings that cannot be honoured',
  unweighted: 'No locality has a weight',
  namelessLocality: 'A locality with no name',
  addresses: 'Endpoint addresses',
  aggregatePolicy: 'The policy of an aggregate',
  emptyWildcard: 'A wildcard that matches nothing',
  emptyHeader: 'An empty header',
  contentType: 'The content type',
  attempts: 'Number of attempts',
  backoff: 'Backoff limit below its base',
  delay: 'Injected delay and timeout',
  ringSize: 'Ring size',
  terminal: 'Terminal hash policy',
  groups: 'Groups in a hash rewrite',
};

class Difference {
  constructor(reason, go, ours) {
    if (!REASONS[reason]) throw new Error(`${reason} is not a known reason to differ`);
    Object.assign(this, { reason: REASONS[reason], go, ours });
  }
}

/** Stands in a table where the two clients are meant to disagree. Both sides are asserted. */
const differs = (reason, go, ours) => new Difference(reason, go, ours);

const expectedOf = (expected, { side }) =>
  expected instanceof Difference ? expected[side] : expected;

const titleOf = (title, expected) =>
  expected instanceof Difference ? `${title} (differs: ${expected.reason})` : title;

module.exports = { REASONS, differs, expectedOf, titleOf };
