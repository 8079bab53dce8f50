// What a user learns from a watch's events alone, and what the model says that they should.
const { XdsClient } = require('xds-mesh');
const { KINDS, kindOf, readHost } = require('./resources');

const STATES = {
  RESOURCE_INVALID: 'invalid',
  RESOURCE_NOT_FOUND: 'missing',
  RESOURCE_REMOVED: 'removed',
  RESOURCE_EXPIRED: 'expired',
};

/** A `remove` event does not say which of the two it was. */
const blur = state => (state === 'removed' || state === 'expired' ? 'gone' : state);

/** Each starts `{ watch, seen, expected }`, and tells `complain` of an event that makes no sense. */
const WATCHERS = {
  resource(xds, name, complain) {
    const { type, read } = KINDS[kindOf(name)];
    let label;
    let state = 'pending';
    const watch = xds
      .watch(type, name)
      .on('update', value => {
        if (label === read(value)) complain(`${name} was announced unchanged`);
        label = read(value);
      })
      .on('remove', () => {
        if (!label) complain(`${name} was removed twice`);
        [label, state] = [undefined, 'gone'];
      })
      .on('error', ({ code, stage }) => {
        if (stage !== 'connection') state = blur(STATES[code] ?? code);
      });
    const expected = ({ cache }) => {
      const entry = cache.entries.get(name);
      return entry.label ?? blur(entry.state);
    };
    return { watch, seen: () => label ?? state, expected };
  },

  wildcard(xds, kind, complain) {
    const { type, read, names } = KINDS[kind];
    const labels = new Map();
    const watch = xds
      .watch(type, '*')
      .on('update', (value, name) => {
        if (labels.get(name) === read(value)) complain(`${name} was announced unchanged`);
        labels.set(name, read(value));
      })
      .on('remove', name => labels.delete(name) || complain(`${name} was removed twice`));
    const expected = ({ cache }) => names.map(name => cache.entries.get(name)?.label).join();
    return { watch, seen: () => names.map(name => labels.get(name)).join(), expected };
  },

  target(xds, name, complain) {
    let snapshot;
    const describe = ({ name, cluster, endpoints, error }) =>
      error
        ? `${name}=${STATES[error.code] ?? error.code}`
        : `${name}=${KINDS.cluster.read(cluster)}@${KINDS.endpoints.read(endpoints)}`;
    const watch = xds
      .watchTarget(name)
      .on('update', ({ listener, virtualHost, clusters }) => {
        if (readHost(virtualHost) !== [...clusters.keys()].join('+')) {
          complain(`${name} has routes to clusters that it lacks`);
        }
        snapshot = [KINDS.listener.read(listener), ...[...clusters.values()].map(describe)].join(
          ' ',
        );
      })
      .on('remove', () => (snapshot = undefined));
    // The host of an HTTP request must share the target's table, whatever becomes of it.
    const handle = XdsClient.meshOf(xds).openTarget({ authority: '', name }, name, {
      targetChanged() {},
    });
    const { target } = handle;
    const host = target.unscoped.addHost(name, { hostChanged() {} });
    const isAlike = () =>
      host.table === target.table &&
      host.paused === target.paused &&
      host.error?.code === target.error?.code;
    return {
      watch: { close: () => (watch.close(), host.close(), handle.release()) },
      seen: () => (isAlike() ? snapshot : 'other routes to an HTTP host'),
      expected: ({ targets }) => targets.get(name).snapshot,
    };
  },
};

module.exports = { WATCHERS };
