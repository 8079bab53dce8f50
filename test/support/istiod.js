'use strict';

// istiod as a pod with no agent meets it: TLS, a check of the token, and the certificate authority,
// in front of a ControlPlane that a test fills. It also makes the pod's mounts and variables.
const { EventEmitter, once } = require('node:events');
const fs = require('node:fs');
const http2 = require('node:http2');
const path = require('node:path');
const { Writer } = require('protobufjs/minimal');
const { ControlPlane } = require('xds-mesh/testing');
const { fieldsAt } = require('../../dist/wire/fields');
const { createAuthority, DAY_MS } = require('./certificates');
const { scratch } = require('./scratch');

const ISTIOD = 'istiod.istio-system.svc';
const CREATE_CERTIFICATE = '/istio.v1.auth.IstioCertificateService/CreateCertificate';
const INVALID_ARGUMENT = 3;
const UNAUTHENTICATED = 16;
const FILES = {
  token: 'var/run/secrets/tokens/istio-token',
  roots: 'var/run/secrets/istio/root-cert.pem',
  crl: 'var/run/secrets/istio/crl/ca-crl.pem',
  labels: 'etc/istio/pod/labels',
  annotations: 'etc/istio/pod/annotations',
  resolver: 'etc/resolv.conf',
};

const spiffeId = (account, namespace = 'shop') =>
  `spiffe://cluster.local/ns/${namespace}/sa/${account}`;

/** A projected token's claims. Nothing here checks its signature. */
function tokenOf({ account = 'web', namespace = 'shop', ...claims } = {}) {
  const part = value => Buffer.from(JSON.stringify(value)).toString('base64url');
  const sub = `system:serviceaccount:${namespace}:${account}`;
  const exp = Math.floor((Date.now() + DAY_MS) / 1000);
  return `${part({ alg: 'RS256' })}.${part({ aud: ['istio-ca'], sub, exp, ...claims })}.c2lnbmVk`;
}

function identityIn(authorization = '') {
  try {
    const { aud, exp, sub } = JSON.parse(Buffer.from(authorization.split('.')[1], 'base64url'));
    const [, , namespace, account] = sub.split(':');
    const isValid = aud.includes('istio-ca') && exp * 1000 > Date.now();
    return isValid && authorization.startsWith('Bearer ') && spiffeId(account, namespace);
  } catch {
    return undefined;
  }
}

const downwardApi = entries =>
  Object.entries(entries)
    .filter(([, value]) => value !== undefined)
    .map(([key, value]) => `${key}=${JSON.stringify(value)}`)
    .join('\n');

function refuse(stream, code, details) {
  const headers = { 'content-type': 'application/grpc', 'grpc-status': code };
  stream.respond({ ...headers, 'grpc-message': details }, { endStream: true });
}

/** A test steers it by setting its fields. It emits `call` with each entry of `calls`. */
class Istiod extends EventEmitter {
  /** Every call so far: `{ kind: 'discovery' | 'certificate', headers, serverName, request }`. */
  calls = [];
  /** It signs workloads' certificates. */
  authority = createAuthority({ organization: 'cluster.local', notAfter: Date.now() + 9 * DAY_MS });
  /** What an answer ends with. */
  roots = this.authority.cert;
  lifetimeMs = DAY_MS;
  clusterId = 'Kubernetes';
  /** `{ code, details }` for the certificate authority to refuse with. */
  failure;
  /** Turns the list of PEM that answers a request into another. It may be async. */
  edit = chain => chain;
  port = 0;
  #sessions = new Set();

  constructor(controlPlane) {
    super();
    this.controlPlane = controlPlane;
    this.server = http2.createSecureServer(this.authority.issue({ dns: [ISTIOD] }));
    this.server.on('stream', (stream, headers) => this.#accept(stream, headers));
    this.server.on('session', session => {
      this.#sessions.add(session.on('close', () => this.#sessions.delete(session)));
    });
  }

  get address() {
    return `127.0.0.1:${this.port}`;
  }

  callsOf(kind) {
    return this.calls.filter(call => call.kind === kind);
  }

  /** Listens, on the same port as before if it has been stopped. */
  async start() {
    await once(this.server.listen(this.port, '127.0.0.1'), 'listening');
    this.port = this.server.address().port;
  }

  stop() {
    this.server.close();
    for (const session of this.#sessions) session.destroy();
  }

  /** Does what istiod does to a connection at its maximum age: a GOAWAY, and later the close. */
  async age() {
    const closing = [...this.#sessions].map(async session => {
      await new Promise(resolve => session.ping(resolve));
      session.goaway();
      await new Promise(resolve => session.ping(resolve));
      session.destroy();
    });
    await Promise.all(closing);
  }

  /** Presents another certificate to new connections. */
  present(name, authority = this.authority) {
    this.server.setSecureContext(authority.issue({ dns: [name] }));
  }

  #accept(stream, headers) {
    stream.on('error', () => {});
    const isCertificate = headers[':path'] === CREATE_CERTIFICATE;
    const isDiscovery = headers[':path'].includes('AggregatedDiscoveryService');
    if (!isCertificate && !isDiscovery) return this.#forward(stream, headers);
    const serverName = stream.session.socket.servername;
    const call = { kind: isCertificate ? 'certificate' : 'discovery', headers, serverName };
    this.calls.push(call);
    const id = headers.clusterid === this.clusterId && identityIn(headers.authorization);
    if (!id) refuse(stream, UNAUTHENTICATED, 'authentication failure');
    else if (isCertificate) this.#certify(stream, id, call).catch(() => stream.close());
    else this.#forward(stream, headers);
    this.emit('call', call);
  }

  async #certify(stream, id, call) {
    const chunks = [];
    await once(
      stream.on('data', chunk => chunks.push(chunk)),
      'end',
    );
    call.request = Buffer.concat(chunks).subarray(5);
    if (this.failure) return refuse(stream, this.failure.code, this.failure.details);
    const { Pkcs10CertificateRequest } = require('@peculiar/x509');
    const csr = new Pkcs10CertificateRequest(String(fieldsAt(call.request, 1)[0]));
    if (!(await csr.verify())) return refuse(stream, INVALID_ARGUMENT, 'CSR signing error');
    const { cert } = this.authority.issue({
      commonName: '',
      uri: [id],
      publicKey: Buffer.from(csr.publicKey.rawData),
      notAfter: Date.now() + this.lifetimeMs,
    });
    const chain = await this.edit([...cert.split(/(?=-----BEGIN)/), this.roots]);
    const body = chain.reduce((out, pem) => out.uint32(10).string(pem), Writer.create()).finish();
    const prefix = Buffer.alloc(5);
    prefix.writeUInt32BE(body.length, 1);
    stream.respond({ 'content-type': 'application/grpc' }, { waitForTrailers: true });
    stream.on('wantTrailers', () => stream.sendTrailers({ 'grpc-status': 0 }));
    stream.end(Buffer.concat([prefix, body]));
  }

  #forward(stream, headers) {
    const session = http2.connect(`http://${this.controlPlane.address}`).on('error', () => {});
    const inner = session.request({ ...headers, ':scheme': 'http' }).on('error', () => {});
    let trailers = { 'grpc-status': 14 };
    inner.on('trailers', given => (trailers = given));
    inner.on('response', response => {
      if (stream.closed) return;
      if ('grpc-status' in response) return stream.respond(response, { endStream: true });
      stream.respond(response, { waitForTrailers: true });
      inner.pipe(stream);
    });
    stream.on('wantTrailers', () => stream.sendTrailers(trailers));
    stream.on('close', () => session.destroy());
    stream.pipe(inner);
  }
}

/**
 * Makes a pod's mounts in a directory, and returns `{ env, paths, write }`. `write('token', text)`
 * replaces a file as the kubelet does, by swapping a link, and removes it if there is no text.
 */
function createPod(t, istiod, { account = 'web', namespace = 'shop', ...pod } = {}) {
  const root = scratch(t)('');
  const paths = Object.fromEntries(Object.entries(FILES).map(([k, v]) => [k, path.join(root, v)]));
  function write(name, text) {
    const file = paths[name];
    if (text === undefined) return fs.rmSync(file, { force: true });
    fs.mkdirSync(path.dirname(file), { recursive: true });
    const data = path.join(fs.mkdtempSync(path.join(root, '..data')), name);
    fs.writeFileSync(data, text);
    fs.symlinkSync(data, `${file}.new`);
    fs.renameSync(`${file}.new`, file);
  }
  const labels = { app: 'web', version: 'v1', 'security.istio.io/tlsMode': 'istio', ...pod.labels };
  write('token', tokenOf({ account, namespace }));
  write('roots', istiod.roots);
  write('labels', downwardApi(labels));
  write('annotations', downwardApi(pod.annotations ?? {}));
  const env = {
    XDS_MESH_ISTIO_ROOT: root,
    POD_NAME: 'web-0',
    POD_NAMESPACE: namespace,
    INSTANCE_IP: '127.0.0.1',
    SERVICE_ACCOUNT: account,
    PROXY_CONFIG: JSON.stringify({ discoveryAddress: istiod.address }),
    ISTIOD_SAN: ISTIOD,
    // Tests run side by side, and would share the usual two ports.
    XDS_MESH_STATUS_PORTS: 'off',
    ...pod.env,
  };
  return { env, paths, write };
}

/** `options` are those of a new ControlPlane, unless they give a `controlPlane` to stand before. */
async function startIstiod(t, { controlPlane, ...options } = {}) {
  const istiod = new Istiod(controlPlane ?? (await ControlPlane.start(options)));
  t.teardown(() => {
    istiod.stop();
    return istiod.controlPlane.close();
  });
  await istiod.start();
  return istiod;
}

module.exports = { createPod, ISTIOD, spiffeId, startIstiod, tokenOf };
