'use strict';

/**
 * The only differences from a sidecar that pass, by their names in docs/istio.md. `matches` is given
 * `{ what, sidecar, ours }` for one value, such as `headers.server` or `seen.0.url`, and then the
 * `request` and both whole answers.
 */
const ALLOWED = {
  'Peer metadata headers': {
    reason:
      "The test's stock Envoy lacks Istio's metadata exchange, so it neither sends these headers " +
      "nor removes ours. Istio's own proxy does both.",
    matches: ({ what, sidecar }) =>
      /headers\.x-envoy-peer-metadata(-id)?$|trailers\.x-envoy-peer-metadata(-id)?$/.test(what) &&
      sidecar === undefined,
  },
};

module.exports = { ALLOWED };
