'use strict';

// A scriptable Linkerd control plane on loopback.
const { createAuthority } = require('./certificates');
const { MeshedBackend } = require('./linkerd/backend');
const { ControllerPort, Topic } = require('./linkerd/controller');
const { Issuer } = require('./linkerd/issuer');
const messages = require('./linkerd/messages');
const { dialAsSidecar } = require('./linkerd/sockets');
const { observe } = require('./linkerd/tap');
const wire = require('./linkerd/wire');
const { scratch } = require('./scratch');

const { add, identityOf, ipText, outboundPolicy, profile, remove, toEndpoint } = messages;
const NOT_FOUND = 5;
const TAP_IDENTITY = identityOf('tap', 'linkerd-viz');
const CONTROLLER_NAMES = {
  identity: identityOf('linkerd-identity', 'linkerd'),
  destination: identityOf('linkerd-destination', 'linkerd'),
  policy: identityOf('linkerd-destination', 'linkerd'),
};

const hostOf = path => path.replace(/:\d+$/, '');
const isAddress = path => /^(\d+\.\d|\[)/.test(path);

class Linkerd {
  root = createAuthority({ commonName: 'root.linkerd.cluster.local' });
  authority = this.root.intermediate({ commonName: 'identity.linkerd.cluster.local' });
  trustAnchors = this.root.cert;
  issuer = new Issuer(this.authority);
  /** `Get`, by path. An unknown one is NOT_FOUND, unless its Service has another port. */
  destination = new Topic({
    request: 'destination.GetDestination',
    response: 'destination.Update',
    keyOf: ({ path }) => path,
    otherwise: path =>
      [...this.#endpoints.keys()].some(known => hostOf(known) === hostOf(path))
        ? {}
        : { code: NOT_FOUND, details: `service ${path} not found` },
  });
  /** `GetProfile`, by path. An unknown one has the default profile. */
  profiles = new Topic({
    request: 'destination.GetDestination',
    response: 'destination.DestinationProfile',
    keyOf: ({ path }) => path,
    otherwise: path => ({ messages: [profile({ fullyQualifiedName: hostOf(path) })] }),
  });
  /** `Watch`, by authority or `ip:port`. An unknown name has the default policy, and an address none. */
  outbound = new Topic({
    request: 'outbound.TrafficSpec',
    response: 'outbound.OutboundPolicy',
    keyOf: ({ authority, addr }) => authority ?? `${ipText(addr.ip)}:${addr.port}`,
    otherwise: key => (isAddress(key) ? { code: NOT_FOUND } : { messages: [outboundPolicy(key)] }),
  });
  /** `WatchPort`, by port. An unknown one is silent. */
  inbound = new Topic({
    request: 'inbound.PortSpec',
    response: 'inbound.Server',
    keyOf: ({ port }) => port,
    otherwise: () => ({}),
  });
  #endpoints = new Map();
  #t;
  #isSecure;

  constructor(t, isSecure) {
    this.#t = t;
    this.#isSecure = isSecure;
    this.tokenFile = scratch(t)('token', 'token-1');
    const port = (name, methods) =>
      new ControllerPort(methods, isSecure && this.credentials(CONTROLLER_NAMES[name]));
    /** Each can be stopped and started alone, and counts its connections. */
    this.ports = {
      identity: port('identity', { '/io.linkerd.proxy.identity.Identity/Certify': this.issuer }),
      destination: port('destination', {
        '/io.linkerd.proxy.destination.Destination/Get': this.destination,
        '/io.linkerd.proxy.destination.Destination/GetProfile': this.profiles,
      }),
      policy: port('policy', {
        '/io.linkerd.proxy.outbound.OutboundPolicies/Watch': this.outbound,
        '/io.linkerd.proxy.inbound.InboundServerPolicies/WatchPort': this.inbound,
      }),
    };
  }

  async start() {
    await Promise.all(Object.values(this.ports).map(port => port.start()));
  }

  async stop() {
    await Promise.all(Object.values(this.ports).map(port => port.stop()));
  }

  /** A pod's variables. `more` adds others, named without their prefix. */
  env({ account = 'web', controllers = Object.keys(this.ports), ...more } = {}) {
    const variables = {
      DESTINATION_CONTEXT: JSON.stringify({ ns: 'shop', nodeName: 'node-1', pod: `${account}-1` }),
      POLICY_WORKLOAD: JSON.stringify({ ns: 'shop', pod: `${account}-1` }),
    };
    for (const name of controllers) {
      variables[`${name.toUpperCase()}_SVC_ADDR`] = this.ports[name].address;
      if (this.#isSecure) variables[`${name.toUpperCase()}_SVC_NAME`] = CONTROLLER_NAMES[name];
    }
    const hasIdentity = controllers.includes('identity');
    if (hasIdentity || this.#isSecure) variables.IDENTITY_TRUST_ANCHORS = this.trustAnchors;
    if (hasIdentity) {
      variables.IDENTITY_LOCAL_NAME = identityOf(account);
      variables.IDENTITY_TOKEN_FILE = this.tokenFile;
    }
    const entries = Object.entries({ ...variables, ...more });
    return Object.fromEntries(entries.map(([name, value]) => [`LINKERD2_PROXY_${name}`, value]));
  }

  /** `{ ca, cert, key }` for an identity, or for a SPIFFE URI. */
  credentials(identity, options) {
    const names = { [identity.includes('://') ? 'uri' : 'dns']: [identity] };
    return { ca: this.trustAnchors, ...this.authority.issue({ ...names, ...options }) };
  }

  /** Sets a Service's endpoints. Open streams get only the difference, as from the real one. */
  setEndpoints(path, items) {
    const json = JSON.stringify;
    const before = this.#endpoints.get(path) ?? [];
    const after = items.map(toEndpoint);
    const known = new Set(before.map(each => json(each)));
    const kept = new Set(after.map(({ addr }) => json(addr)));
    const added = after.filter(each => !known.has(json(each)));
    const removed = before.filter(({ addr }) => !kept.has(json(addr)));
    this.#endpoints.set(path, after);
    this.destination.prepare(path, ...(after.length ? [add(after)] : []));
    if (added.length) this.destination.push(path, add(added));
    if (removed.length) this.destination.push(path, remove(removed));
  }

  /** Gives a Service's port a cluster IP, `address`, which then has its profile and policy. */
  setClusterIp(address, path, policy = outboundPolicy(path)) {
    this.profiles.set(address, profile({ fullyQualifiedName: hostOf(path) }));
    this.outbound.set(address, policy);
  }

  /** `mode` is 'transport-header' (the default), 'opaque', 'transparent' or 'unmeshed'. */
  async startBackend(name, { identity = identityOf('orders'), ...options } = {}) {
    const credentials = this.credentials(identity);
    const backend = new MeshedBackend(name, { identity, credentials, ...options });
    this.#t.teardown(() => backend.stop());
    await backend.start();
    return backend;
  }

  /** Connects to `identity` as the sidecar of `as`. With `as: null`, it has no certificate. */
  dial({ as = identityOf('web'), ...options }) {
    return dialAsSidecar({ ca: this.trustAnchors, ...(as && this.credentials(as)), ...options });
  }

  /** Taps the pod `identity` on `port`. The request has a limit of 100 and matches everything. */
  tap({ as = TAP_IDENTITY, ...dial }, request) {
    const everything = { limit: 100, match: { all: {} }, ...request };
    const credentials = { ca: this.trustAnchors, ...(as && this.credentials(as)) };
    return observe(
      this.#t,
      { ...credentials, ...dial },
      Buffer.isBuffer(request) ? request : everything,
    );
  }
}

/** With `tls: false` the controllers speak plaintext, and `env()` gives them no names. */
async function startLinkerd(t, { tls = true } = {}) {
  const linkerd = new Linkerd(t, tls);
  t.teardown(() => linkerd.stop());
  await linkerd.start();
  return linkerd;
}

module.exports = {
  ...messages,
  ...wire,
  CONTROLLER_NAMES,
  TAP_IDENTITY,
  dialAsSidecar,
  observe,
  startLinkerd,
};
